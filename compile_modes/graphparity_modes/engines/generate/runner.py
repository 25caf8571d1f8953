"""The runner of `generate`: transformers' own loop, cache, padding and speculation."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from graphparity.base.precisions import FULL_PRECISION
from graphparity.base.workload import Request, Workload
from graphparity.engine import engine_of
from graphparity.errors import UsageError
from graphparity.runner import Facts, RunSpec
from graphparity.trace import Features, Guide, Path, Step, Trace
from graphparity.workers.serve import heartbeat, progress
from graphparity_modes.compile.function import CompiledFunction
from graphparity_modes.engines.driving import Account
from graphparity_modes.engines.generate.part import Generate, sampling_config
from graphparity_modes.inprocess.host import ModelHost
from graphparity_modes.inprocess.readout import read_steps
from graphparity_modes.inprocess.site import Site, StepTensors
from graphparity_modes.models.layers import require_transformers
from graphparity_modes.models.load import load_model

_ROUNDED_CACHE = "graphparity_modes.engines.generate.rounded_cache:RoundedCacheRunner"
_ORDINARY = "DynamicCache"
# Every other name is an old one for the static cache.
_CLASSES = {
    "dynamic": _ORDINARY,
    "offloaded": _ORDINARY,
    "quantized": "QuantizedCache",
    "paged": "PagedAttentionCache",
}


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
        if self._part.cache_implementation != "quantized":
            return facts
        dtype = self.spec.case.dtype
        return replace(
            facts, plain_rounding=_ROUNDED_CACHE, precision="float16" if dtype == FULL_PRECISION else dtype
        )

    def run(self, workload: Workload, guide: Guide | None) -> Trace:
        requests: list[list[Step]] = []
        for index, (numbers, batch) in enumerate(workload.numbered()):
            progress(*workload.progress_at(index))
            rows = dict(zip(numbers, batch.requests, strict=True))
            # Every row runs as long as the longest, and transformers speculates for one row only.
            reach = max(len(r.prompt) for r in batch.requests) + max(r.steps for r in batch.requests) - 1
            together = not self._part.speculates and reach <= self.facts.context
            groups: dict[object, dict[int, Request]] = {}
            for number, request in rows.items():  # one call has one way to sample
                groups.setdefault(request.sampling if together else number, {})[number] = request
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
        if sampling := next(iter(rows.values())).sampling:
            config.update(**sampling_config(sampling))
        self._prompt_width, self._widths = width, []
        output = self.model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            generation_config=config,
            logits_processor=[forcing] if forcing else None,
            assistant_model=self._assistant,
        )
        self._count(output, width, steps)
        fed = output.sequences[:, width:].tolist()
        emitted = torch.stack(forcing.choices, dim=1).tolist() if forcing else fed
        path, requests = Path(ran=(str(self._part),), rows=len(rows)), []
        for row, request in enumerate(rows.values()):
            end = next((n for n in range(1, len(fed[row])) if request.ends_with(fed[row][:n])), len(fed[row]))
            logits = torch.stack([step[row] for step in output.logits[:end]])  # [steps, vocabulary]
            probes = guide.probes[guided[row][:end]] if guide else None
            requests.append(read_steps(logits, emitted[row][:end], self.spec.case.top_k, probes, path))
        return requests

    def _count(self, output: Any, width: int, steps: int) -> None:
        self._caching.see(output.get("past_key_values", output.get("cache")), self._widths[0], width, steps)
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


class CacheWatch:
    """Sees the cache and the prefill of each call of generate."""

    def __init__(self, part: Generate) -> None:
        self._part, self._cache = part, "none"
        self._chunked = self._lengthened = self._decoded = False

    def see(self, cache: Any, first_width: int, width: int, steps: int) -> None:
        """`first_width` is that of the first forward pass, and `width` that of the prompts."""
        if cache is not None:
            self._cache = "offloaded " * bool(getattr(cache, "offloading", False)) + type(cache).__name__
        lengths = [getattr(layer, "max_cache_len", 0) for layer in getattr(cache, "layers", ())]
        self._lengthened |= self._part.max_cache_len == max(lengths, default=0) >= width + steps
        self._chunked |= first_width < width
        self._decoded |= steps > 1

    def features(self, against_no_cache: bool) -> Features:
        """The default cache is no fast path, except beside a reference that has none."""
        part = self._part
        chosen = not part.use_cache or part.cache_implementation not in (None, "dynamic")
        return {
            "cache": (chosen or against_no_cache) and self._cache,
            "cache length": self._lengthened and str(part.max_cache_len),
            "cache config": self._quantized and bool(part.cache_config) and str(part.cache_config),
            "prefill in chunks of": self._chunked and str(part.prefill_chunk_size),
        }

    def doubts(self) -> list[str]:
        part, asked = self._part, self._part.cache_implementation or ""
        expected = "offloaded " * ("offloaded" in asked) + _CLASSES.get(asked, "StaticCache")
        causes = {}
        if asked and self._cache != expected:
            causes["cache_implementation"] = (
                f"generate's cache was {self._cache}; choose another, or remove it"
            )
        elif asked == "quantized" and not self._decoded:
            causes["cache_implementation"] = "only decode reads quantized values; use 2 steps or more"
        if not part.use_cache and self._cache != "none":
            causes["use_cache"] = f"generate kept a {self._cache} all the same; remove it"
        if part.cache_config and not self._quantized:
            causes["cache_config"] = 'only cache_implementation="quantized" reads it; set that, or remove it'
        if part.max_cache_len and not self._lengthened:
            causes["max_cache_len"] = (
                "it lengthened no static cache; use one, and a length above the prompt plus the steps"
            )
        if part.prefill_chunk_size and not self._chunked:
            fix = (
                "check it without speculation" if part.speculates else "use smaller chunks, or longer prompts"
            )
            causes["prefill_chunk_size"] = f"no prompt was split; {fix}"
        return [f"{option} had no effect: {cause}" for option, cause in causes.items()]

    @property
    def _quantized(self) -> bool:
        return self._cache == _CLASSES["quantized"]
