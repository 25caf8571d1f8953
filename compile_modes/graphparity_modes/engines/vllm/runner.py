"""The runner of `vllm`. Deleting an engine frees no memory, so each lives and dies with one worker."""

import contextlib
import copy
import dataclasses
import inspect
import os
import secrets
from collections.abc import Sequence
from contextlib import AbstractContextManager
from enum import Enum
from importlib import import_module
from importlib.metadata import version
from typing import Any

from graphparity.base.files import scratch_folder
from graphparity.base.inputs import ADAPTERS, CONVERSATIONS, IMAGES
from graphparity.base.precisions import DTYPES
from graphparity.base.sampling import EXTRAS, PENALTIES
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.checks.hand_written import read_output
from graphparity.completions import Completion, best_of
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun, UsageError, first_line, unknown
from graphparity.runner import Facts, RunSpec
from graphparity.trace import Guide, Trace
from graphparity.workers.serve import progress
from graphparity_modes.engines.driving import (
    ALONE,
    PREFILLED,
    Account,
    Ask,
    drive,
    exact_float32,
    sampling_options,
)
from graphparity_modes.engines.vllm import probe
from graphparity_modes.engines.vllm.evidence import run_together, weigh_counts, with_paths
from graphparity_modes.engines.vllm.inputs import count_whole_images, lora_requests, prompt_of
from graphparity_modes.engines.vllm.part import Vllm, require_known_keys
from graphparity_modes.models.image_forms import image_forms
from graphparity_modes.serve.narrator import Narrator

# With any of these, vLLM runs another model than the one that transformers would load.
_OTHER_WEIGHTS = (
    "hf_overrides",
    "hf_config_path",
    "load_format",
    "model_weights",
    "revision",
    "rope_scaling",
)

_DEFAULT_MAX_LOGPROBS = 20
_FORCING = "graphparity_modes.engines.vllm.forcing"


class VllmRunner(AbstractContextManager["VllmRunner"]):
    def __init__(self, spec: RunSpec) -> None:
        (part,) = spec.mode.parts
        assert isinstance(part, Vllm)
        self._spec, self._part = spec, part
        progress("starting vLLM")
        require_known_keys(part.options)
        self._switches = exact_float32()
        self._vllm = vllm = import_module("vllm")
        arguments = llm_arguments(vllm, part, spec.case)
        self._files, self._adapters = contextlib.ExitStack(), dict[str | None, Any]()
        if spec.case.adapter_names:
            self._adapters, keys = lora_requests(spec.case, self._files.enter_context(scratch_folder()))
            arguments = keys | arguments
        forces = part.force and not (part.speculates or spec.case.sampling)
        self._feeding, needed = choose_feeding(vllm, arguments) if forces else (None, {})
        self._llm = vllm.LLM(**arguments | needed)
        self._config = self._llm.llm_engine.vllm_config
        # A candidate's proof counts only if the reference is seen not to call it.
        sides = [part] if spec.role == "candidate" else [part, *map(engine_of, spec.case.modes)]
        proofs = sorted({side.proof for side in sides if isinstance(side, Vllm) and side.proof})
        self._llm.collective_rpc("graphparity_watch", args=(proofs,))
        count_whole_images(getattr(self._config.model_config, "hf_config", None))
        self._narrator = Narrator(self._config.cache_config.block_size, (), part.traits.draft_length + 1)
        self._ticks = 0

    def __exit__(self, *exception: object) -> None:
        """Shut vLLM down so that it releases its devices. Whatever is left is killed with the worker."""
        with contextlib.suppress(Exception):
            self._llm.llm_engine.engine_core.shutdown()
        self._files.close()

    def describe(self) -> Facts:
        model = self._config.model_config
        dtype = str(model.dtype).removeprefix("torch.")
        plain = not model.quantization and self._config.cache_config.cache_dtype == "auto" and dtype in DTYPES
        oracle = plain and not any(self._part.options.get(key) for key in _OTHER_WEIGHTS)
        variants = (PREFILLED, ALONE) if self._feeding else (PREFILLED,)
        whole = getattr(model, "hf_config", None)
        forms = image_forms(whole, lambda: self._tokenizer().get_added_vocab())
        extras = PENALTIES if self._part.speculates else EXTRAS  # its verifier takes no bias
        return Facts(
            abilities=(CONVERSATIONS, ADAPTERS, *[IMAGES] * bool(forms), *extras),
            image_forms=forms,
            budget=self._budget,
            has_vision=hasattr(whole, "vision_config"),
            vocabulary=model.get_vocab_size(),
            context=model.max_model_len - 1,  # vLLM keeps a place for the last token, which is never fed
            engine="vllm",
            variants=() if oracle else variants,
            fallback_variants=variants,
            computes_in=dtype if plain else None,
            precision=dtype if plain else "bfloat16" if dtype == "bfloat16" else "float16",
            largest_batch=self._config.scheduler_config.max_num_seqs,
            forms_batches=True,
            samples=True,
            scores_prompts=True,
            provenance={
                "vllm": self._vllm.__version__,
                "dtype": dtype,
                "device": self._llm.collective_rpc("graphparity_report")[0]["device"] or "unnamed",
                "torch": version("torch"),
                **self._switches,
            },
        )

    def encode(self, prompts: Sequence[str]) -> list[list[int]]:
        return [list(self._tokenizer().encode(prompt)) for prompt in prompts]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [self._tokenizer().decode(list(tokens)) for tokens in sequences]

    def run(self, workload: Workload, guide: Guide | None) -> Trace:
        top_k = min(self._spec.case.top_k, self._config.model_config.get_vocab_size())
        return drive(self, self._spec, workload, guide, top_k, scores=True, load_weights=self._load_weights)

    def _load_weights(self, updated: bool) -> None:
        """As an RL loop does it: other weights in place, and then the cached prefixes go."""
        from graphparity_modes.models.load import read_model
        from graphparity_modes.models.seeded import change_weights

        case = self._spec.case
        with scratch_folder() as folder:
            model = read_model(case.model, self.describe().provenance["dtype"], case.trust_remote_code)[0]
            if updated:
                change_weights(model, case.seed)
            model.save_pretrained(folder)
            self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        self._llm.reset_prefix_cache()

    def complete(self, asks: Sequence[Ask], top_k: int) -> list[Completion]:
        fed = [self._fed(ask) for ask in asks]
        prompts = [
            prompt_of(ask, getattr(self._config.model_config, "hf_config", None))
            | ({"cache_salt": secrets.token_hex(16)} if ask.cold else {})
            for ask in asks
        ]
        sampling = [self._sampling(ask, top_k, tokens) for ask, tokens in zip(asks, fed, strict=True)]
        adapters = [self._adapters.get(ask.inputs.adapter) for ask in asks]
        outputs = run_together(self._llm, prompts, sampling, [ask.arrives for ask in asks], adapters)
        if any(
            ask.inputs.images and tuple(out.prompt_token_ids) != ask.prompt
            for ask, out in zip(asks, outputs, strict=True)
        ):
            raise CouldNotRun(
                "vLLM's processor gives an image other tokens than were planned; add --no-images"
            )
        answers = {
            output.request_id: _with_scores(_own_choices(read_output(output), tokens), output, ask.scored)
            for output, tokens, ask in zip(outputs, fed, asks, strict=True)
        }
        journal = self._llm.collective_rpc("graphparity_passes")[0]
        self._ticks += len(journal)
        return with_paths(asks, answers, journal, self._narrator, self._ticks - len(journal))

    def account(self) -> Account:
        compilation = self._config.compilation_config
        graph_mode = getattr(getattr(compilation, "cudagraph_mode", None), "name", "NONE")
        captures = graph_mode != "NONE" and bool(compilation.cudagraph_capture_sizes)
        reports = self._llm.collective_rpc("graphparity_report")
        account = weigh_counts(self._part, reports, captures, self._spec.role == "candidate")
        account.budget = self._budget
        account.caches_prefixes = bool(self._config.cache_config.enable_prefix_caching)
        if str(self._config.model_config.dtype) == "torch.float32" and reports[0]["device"].startswith(
            "cuda"
        ):
            account.notes.append(
                "float32 rules out FlashAttention and FlashInfer, so this tests another attention"
            )
        account.forced = self._feeding is not None
        account.features["KV cache"] = str(self._config.cache_config.cache_dtype)
        metrics = self._llm.get_metrics() if self._part.speculates else ()
        drafted, accepted = (
            sum(metric.value for metric in metrics if metric.name == f"vllm:spec_decode_num_{kind}_tokens")
            for kind in ("draft", "accepted")
        )
        account.speculation(self._part.speculates, drafted, accepted)
        reference = self._spec.case.reference.parts
        if reference and isinstance(reference[0], Vllm) and self._spec.mode in self._spec.case.modes:
            dropped = sorted(self._part.options.keys() - reference[0].options.keys())
            account.notes += [f"the reference ran without {', '.join(dropped)}"] * bool(dropped)
        return account

    @property
    def _budget(self) -> int:
        scheduler = self._config.scheduler_config
        return int(scheduler.max_num_batched_tokens if scheduler.enable_chunked_prefill else 0)

    def _fed(self, ask: Ask) -> list[int]:
        """The tokens to force. A processor omits the last, never fed back, to test vLLM's own sampler."""
        forced = {Feeding.REPLAY: ask.forced, Feeding.PROCESSOR: ask.forced[:-1], None: ()}
        return list(forced[self._feeding])

    def _sampling(self, ask: Ask, top_k: int, fed: list[int]) -> Any:
        forcing: dict[str, Any] = {}
        scoring = {"prompt_logprobs": top_k} if ask.scored else {}
        if fed and self._feeding is Feeding.REPLAY:
            forcing = {"trace_decode_token_ids": fed}
        elif fed:
            from graphparity_modes.engines.vllm.forcing import ARGUMENT

            forcing = {"extra_args": {ARGUMENT: fed}}
        return self._vllm.SamplingParams(
            **{"temperature": 0, **sampling_options(ask)},
            max_tokens=ask.steps,
            logprobs=top_k,
            ignore_eos=True,
            detokenize=False,
            **forcing,
            **scoring,
        )

    def _tokenizer(self) -> Any:
        if self._part.options.get("skip_tokenizer_init"):
            raise UsageError("vLLM has no tokenizer under skip_tokenizer_init; give the prompts as token ids")
        return self._llm.get_tokenizer()


def _with_scores(completion: Completion, output: Any, positions: int) -> Completion:
    listed = (output.prompt_logprobs or [])[-positions:] if positions else []
    scores = [{token: entry.logprob for token, entry in each.items()} for each in listed]
    return Completion(completion.tokens, [*scores, *completion.tops])


def _own_choices(completion: Completion, fed: list[int]) -> Completion:
    """Replace each forced token with the one vLLM would have emitted: the top of its own list."""
    if list(completion.tokens[: len(fed)]) != fed:
        raise CouldNotRun("this vLLM did not feed the tokens that it was given; run it free with force=False")
    choices = map(best_of, completion.tops[: len(fed)])
    return Completion([*choices, *completion.tokens[len(fed) :]], completion.tops)


class Feeding(Enum):
    """How tokens are forced. Each of vLLM's two model runners allows one way."""

    PROCESSOR = "a logits processor"
    REPLAY = "trace replay"


def llm_arguments(vllm: Any, part: Vllm, case: Case) -> dict[str, Any]:
    arguments: dict[str, Any] = {"model": case.model, "dtype": case.dtype}
    for key in ("trust_remote_code", "quantization"):
        if getattr(case, key):
            arguments[key] = getattr(case, key)
    if case.top_k > _DEFAULT_MAX_LOGPROBS:
        arguments["max_logprobs"] = case.top_k
    arguments |= part.options
    if known := _engine_fields(vllm):
        known += inspect.signature(vllm.LLM).parameters
        for key in arguments.keys() - known:
            raise unknown("vLLM key", key, known)
    if part.speculates:
        arguments["disable_log_stats"] = False  # vLLM counts drafts only with its stats on
    if theirs := arguments.get("worker_extension_cls"):
        os.environ[probe.THEIRS] = theirs
    return arguments | {"worker_extension_cls": f"{probe.__name__}.{'ProbeAndTheirs' if theirs else 'Probe'}"}


def choose_feeding(vllm: Any, arguments: dict[str, Any]) -> tuple[Feeding | None, dict[str, Any]]:
    """Choose how to force tokens by vLLM's model runner: a processor would silently turn V2 into V1."""
    fields = _engine_fields(vllm)
    try:
        trial = copy.deepcopy({key: value for key, value in arguments.items() if key in fields})
        config = vllm.EngineArgs(**{k: v for k, v in trial.items() if v is not None}).create_engine_config()
        replays = "enable_trace_replay" in fields
        # A vLLM that has trace replay and no such attribute has runner V2 alone.
        if getattr(
            config, "use_v2_model_runner", replays or os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1"
        ):
            return (Feeding.REPLAY, {"enable_trace_replay": True}) if replays else (None, {})
        import_module(_FORCING)
    except Exception as error:  # a free run is still a check, and the start itself reports a wrong key
        print(f"graphparity cannot force this vLLM: {first_line(error)}")
        return None, {}
    theirs = arguments.get("logits_processors") or ()
    return Feeding.PROCESSOR, {"logits_processors": [*theirs, f"{_FORCING}:Forcing"]}


def _engine_fields(vllm: Any) -> list[str]:
    return (
        [field.name for field in dataclasses.fields(vllm.EngineArgs)] if hasattr(vllm, "EngineArgs") else []
    )
