"""The runner of `generate`: transformers' own loop, cache, padding and speculation."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor

from graphparity.base.files import scratch_folder
from graphparity.base.inputs import ADAPTERS, CONVERSATIONS, IMAGES
from graphparity.base.precisions import FULL_PRECISION
from graphparity.base.sampling import BIAS, REPETITION
from graphparity.base.workload import Request, Workload
from graphparity.engine import engine_of
from graphparity.errors import Unavailable, UsageError
from graphparity.runner import Facts, RunSpec
from graphparity.trace import Guide, Path, Step, Trace, emitted_in
from graphparity.workers.serve import heartbeat, progress
from graphparity_modes.compile.function import CompiledFunction
from graphparity_modes.engines.driving import Account
from graphparity_modes.engines.generate.caching import CacheWatch
from graphparity_modes.engines.generate.part import Generate, sampling_config
from graphparity_modes.engines.generate.turns import KeptCaches
from graphparity_modes.inprocess.host import ModelHost
from graphparity_modes.inprocess.readout import read_steps
from graphparity_modes.inprocess.row import Row
from graphparity_modes.inprocess.site import Site, StepTensors
from graphparity_modes.inprocess.step import cache_keyword, forward_parameters
from graphparity_modes.models.adapters import folder_of
from graphparity_modes.models.images import image_arguments
from graphparity_modes.models.layers import require_transformers
from graphparity_modes.models.load import load_model

_ROUNDED_CACHE = "graphparity_modes.engines.generate.rounded_cache:RoundedCacheRunner"
_CACHE_NAMES = ("past_key_values", "cache", "cache_params")


class GenerateRunner(ModelHost):
    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        require_transformers(self.model, "generate")
        (part,) = spec.mode.parts
        assert isinstance(part, Generate)
        self._part, self._site, self._config = part, Site(self.device), part.generation_config()
        self._assistant = self._load_assistant(part.assistant_model) if part.assistant_model else None
        self.model.generation_config = transformers.GenerationConfig()
        self._widths: list[int] = []  # of each forward pass in one call of generate
        self._passes = self._compiled_passes = self._drafted = self._accepted = 0
        self._prompt_width, self._caching = 0, CacheWatch(part)
        self._watch_passes()
        if part.compiles:
            self._watch_compilation()

    def describe(self) -> Facts:
        provenance = {
            **super().describe().provenance,
            "generate": f"(transformers {transformers.__version__})",
        }
        largest = 1 if self._part.speculates else None
        facts = replace(
            self.facts, provenance=provenance, largest_batch=largest, reloads_weights=False, samples=True
        )
        abilities = (CONVERSATIONS, ADAPTERS, REPETITION, BIAS, *[IMAGES] * bool(facts.image_forms))
        facts = replace(facts, abilities=abilities)
        if self._part.cache_implementation != "quantized":
            return facts
        dtype = self.spec.case.dtype
        return replace(
            facts, plain_rounding=_ROUNDED_CACHE, precision="float16" if dtype == FULL_PRECISION else dtype
        )

    def run(self, workload: Workload, guide: Guide | None) -> Trace:
        requests: list[list[Step]] = []
        self._caches = KeptCaches(workload)
        self._generator = self._with_adapters(workload.adapters) if workload.adapters else self.model
        for index, (numbers, batch) in enumerate(workload.numbered(None if guide else emitted_in(requests))):
            progress(*workload.progress_at(index))
            rows = dict(zip(numbers, batch.requests, strict=True))
            # Every row runs as long as the longest, and transformers speculates for one row only.
            reach = max(len(r.prompt) for r in batch.requests) + max(r.steps for r in batch.requests) - 1
            together = not self._part.speculates and reach <= self.facts.context
            groups: dict[object, dict[int, Request]] = {}
            for number, request in rows.items():  # one call has one way to sample
                is_alone = not together or request.inputs.conversation or request.inputs.images
                groups.setdefault(number if is_alone else request.sampling, {})[number] = request
            answers = {
                number: steps
                for group in groups.values()
                for number, steps in zip(group, self._generate(group, guide), strict=True)
            }
            requests += [answers[number] for number in rows]
        self._site.log.close()
        account = self._account()
        return Trace.of(
            requests,
            forced=guide is not None and not self._part.speculates,
            features=account.features,
            counts={self._part.name: account.counts, **self._site.log.counts},
            doubts=(*self._site.log.doubts, *account.doubts),
            texts=self.texts(requests),
        )

    def _generate(self, rows: dict[int, Request], guide: Guide | None) -> list[list[Step]]:
        width, steps = max(len(r.prompt) for r in rows.values()), max(r.steps for r in rows.values())
        padded = [[-1] * (width - len(request.prompt)) + list(request.prompt) for request in rows.values()]
        ids = torch.tensor(padded, device=self.device)  # [rows, width]
        guided = [[guide.row(number, step) for step in range(steps)] for number in rows] if guide else []
        forcing = _Forcing(guide.tokens[guided].tolist()) if guide and not self._part.speculates else None
        config = copy.deepcopy(self._config)
        config.max_new_tokens = steps
        (number, first), shown = next(iter(rows.items())), ids.clamp(min=0)
        if first.sampling:
            config.update(**sampling_config(first.sampling))
            if first.sampling.steers:  # a penalty must not count what is masked, whatever it is
                shown = ids.where(ids >= 0, shown[(ids >= 0).sum(1).argmax()])
        cache, kept = self._caches.take(first)
        options = image_arguments(self.model, first.inputs.images, shown) | self._going_on(
            first, cache, config
        )
        if self._generator is not self.model:
            options["adapter_names"] = [self._peft_names[each.inputs.adapter] for each in rows.values()]
        self._prompt_width, self._widths = width - kept, []
        output = self._generator.generate(
            **options,
            input_ids=shown,
            attention_mask=(ids >= 0).long(),
            generation_config=config,
            logits_processor=[forcing] if forcing else None,
            assistant_model=self._assistant,
        )
        cache = next(filter(lambda each: each is not None, map(output.get, _CACHE_NAMES)), None)
        self._count(cache, width - kept, steps)
        fed = output.sequences[:, width:].tolist()
        self._caches.keep(Row(number, first, 0, fed[0]), cache)
        emitted = torch.stack(forcing.choices, dim=1).tolist() if forcing else fed
        path, requests = Path(ran=(str(self._part),), rows=len(rows), hit=kept), []
        for row, request in enumerate(rows.values()):
            end = next((n for n in range(1, len(fed[row])) if request.ends_with(fed[row][:n])), len(fed[row]))
            logits = torch.stack([step[row] for step in output.logits[:end]])  # [steps, vocabulary]
            probes = guide.probes[guided[row][:end]] if guide else None
            requests.append(read_steps(logits, emitted[row][:end], self.spec.case.top_k, probes, path))
        return requests

    def _going_on(self, request: Request, cache: Any, config: Any) -> dict[str, Any]:
        """The keyword that passes a conversation's cache in. A static one needs room for all its turns."""
        if request.inputs.conversation and "static" in (config.cache_implementation or ""):
            config.max_cache_len = max(config.max_cache_len or 0, self._caches.longest)
        if cache is None:
            return {}
        config.cache_implementation = config.cache_config = config.max_cache_len = None
        return {cache_keyword(forward_parameters(self.model)): cache}

    def _with_adapters(self, names: Sequence[str]) -> Any:
        """PEFT's own model, which takes an adapter's name for each row."""
        if find_spec("peft") is None:
            raise Unavailable("generate needs peft for adapters; install graphparity's `lora` extra")
        from peft import PeftConfig, PeftModel

        self._peft_names: dict[str | None, str] = {
            None: "__base__",
            **{name: f"adapter{at}" for at, name in enumerate(names)},
        }
        with scratch_folder() as scratch:
            folders = {self._peft_names[name]: folder_of(name, self.model, scratch) for name in names}
            name, folder = folders.popitem()
            # A task's own class would put its method in place of the one that is watched.
            model = PeftModel(self.model, PeftConfig.from_pretrained(folder), name)
            for each, place in {name: folder, **folders}.items():
                model.load_adapter(place, each)
        return model.eval()

    def _count(self, cache: Any, width: int, steps: int) -> None:
        self._caching.see(cache, self._widths[0], width, steps)
        if self._part.speculates:
            self._drafted += sum(self._widths) - width - (len(self._widths) - 1)
            self._accepted += steps - len(self._widths)
        self._passes += (len(self._widths) if self._part.speculates else steps) - 1

    def _account(self) -> Account:
        account = Account(counts={"decode_passes": self._passes}, doubts=self._caching.doubts())
        reference = engine_of(self.spec.case.reference)
        uncached = isinstance(reference, Generate) and not reference.use_cache
        account.features = self._caching.features(uncached) | {"compilation": self._compiled_passes > 0}
        account.speculation(self._part.speculates, self._drafted, self._accepted)
        if self._part.compiles:
            account.counts["compiled_passes"] = self._compiled_passes
            if not self._passes:
                account.doubts.append("generate compiles decode alone, and none ran; use 2 steps or more")
            elif (missed := self._passes - self._compiled_passes) > 0:
                account.doubts.append(f"generate ran {missed} of its {self._passes} decode passes eagerly")
        return account

    def _watch_passes(self) -> None:
        prepare = self.model.prepare_inputs_for_generation

        @functools.wraps(prepare)  # generate reads its signature
        def watched(*args: Any, **kwargs: Any) -> Any:
            heartbeat()
            inputs = prepare(*args, **kwargs)
            self._widths.append(inputs["input_ids"].shape[1])
            return inputs

        self.model.prepare_inputs_for_generation = watched

    def _watch_compilation(self) -> None:
        """Replace generate's torch.compile call with a counted one. It still decides what and when."""
        site = replace(self._site, tensors=StepTensors(weights=tuple(self.model.parameters())))
        compiled = CompiledFunction(self._part.compiler(), self.model.__call__, site)

        def watched(**inputs: Any) -> Any:
            with self._site.step() as marks:
                output = compiled(**inputs)
            if sum(self._widths) > self._prompt_width:  # a prefill's chunks must not stand in for decode
                self._compiled_passes += bool(marks.ran or marks.excused)  # a CUDA graph's warm-up is excused
            return output

        self.model.get_compiled_call = lambda config: watched

    def _load_assistant(self, name: str) -> Any:
        case = self.spec.case
        assistant, _ = load_model(name, case.dtype, self.device, case.trust_remote_code)
        if (size := assistant.config.get_text_config(decoder=True).vocab_size) != self.facts.vocabulary:
            raise UsageError(f"{name} has {size} token ids, and {case.model} has {self.facts.vocabulary}")
        assistant.generation_config = transformers.GenerationConfig(**self._part.assistant_options)
        return assistant


class _Forcing:
    """A logits processor that notes generate's own choice, then makes it take the reference's."""

    def __init__(self, tokens: Sequence[Sequence[int]]) -> None:
        self._tokens = torch.tensor(tokens)  # [rows, steps]
        self.choices: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        step = min(len(self.choices), self._tokens.shape[1] - 1)  # generate may run ahead, and undo it
        self.choices.append(scores.argmax(dim=-1))
        forced = self._tokens[:, step, None].to(scores.device)
        return torch.full_like(scores, -torch.inf).scatter_(1, forced, 0.0)
