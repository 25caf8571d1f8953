import dataclasses
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from fnmatch import fnmatchcase
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from graphparity.base.periods import period_in_settings
from graphparity.base.serving import UNCUT, WHOLE, Serving
from graphparity.engine import Engine, Settings, require_valid_variables, split_variables, variable_switches
from graphparity.environment import Variables
from graphparity.errors import Unavailable, UsageError, unknown
from graphparity.mode import Mode, Part, Traits, spell_precision
from graphparity.runner import RunSpec
from graphparity_modes.engines.settings import engine_variables, option_settings

COMPILATION_KEYS = ("compilation_config", "cudagraph_capture_sizes", "additional_config")
SPECULATION_KEYS = ("speculative_config", "spec_method", "spec_model", "spec_tokens")

_LARGEST_AIMED_BUCKET = 512
_USUAL_DRAFT_LENGTH = 3
_TABLES = (
    "compilation_config",
    "additional_config",
    "attention_config",
)  # whose keys are settings of their own
# `LLM` builds these from a dict, keeping only the keys that it knows.
_FILTERED = {
    "compilation_config": "CompilationConfig",
    "attention_config": "AttentionConfig",
    "structured_outputs_config": "StructuredOutputsConfig",
    "profiler_config": "ProfilerConfig",
}


@dataclass(frozen=True)
class Vllm(Engine):
    """vLLM's offline LLM class. Keys that are not graphparity's go to it untouched."""

    name = "vllm"
    example = 'vllm(compilation_config={"cudagraph_mode": "FULL"}, max_model_len=2048, env={...})'
    runner = "graphparity_modes.engines.vllm.runner:VllmRunner"
    takes_images = updates_weights = True
    hunted = (
        "block_size=32",
        "max_num_batched_tokens=40, max_num_seqs=8, serving=True",
        "enable_prefix_caching=False",
        "async_scheduling=False",
        'speculative_config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}',
    )

    options: dict[str, Any] = field(default_factory=dict, metadata={"rest": True})
    precision: str | None = field(default=None, kw_only=True, compare=False)  # if its weights are quantized
    force: bool = field(default=True, kw_only=True, compare=False)
    reference_env: Variables = field(
        default_factory=dict, kw_only=True, compare=False, metadata={"variables": True}
    )
    # Keys, or patterns of them.
    candidate_only: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    # The reference's own keys.
    baseline: dict[str, Any] = field(default_factory=dict, kw_only=True, compare=False)
    proof: str | None = field(default=None, kw_only=True, compare=False)  # "package.module:function"
    serving: bool = field(default=False, kw_only=True, compare=False)  # aim the workload at its scheduler
    # An object's repr may hold its address, which differs in the worker, so the spelling is settled once.
    spelling: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        spell_precision(self)
        require_valid_variables(self.reference_env, "vllm.reference_env")
        if "model" in self.options:
            raise UsageError("vllm runs the case's model; give it as MODEL, not as vllm(model=...)")
        if any(isinstance(keys.get("hf_token"), str) for keys in (self.options, self.baseline)):
            raise UsageError("vLLM's keys are printed in every report; export HF_TOKEN in place of hf_token")
        if self.options.get("logprobs_mode", "raw_logprobs") != "raw_logprobs":
            raise UsageError("only raw log-probabilities can be compared; remove logprobs_mode")
        for pattern in self.candidate_only:
            if not any(fnmatchcase(key, pattern) for key in self.options):
                raise unknown("candidate_only key", pattern, self.options)
        if self.proof is not None and not all(self.proof.partition(":")):
            raise UsageError('vllm.proof names a function or a method, as "package.module:Class.method"')
        object.__setattr__(self, "spelling", Part.__str__(self))

    def __str__(self) -> str:
        return self.spelling

    def arguments(self) -> dict[str, Any]:
        return {key: _plain(value) for key, value in super().arguments().items()}

    @property
    def follows_dtype(self) -> bool:
        return "dtype" not in self.options

    @property
    def draft_model(self) -> str | None:
        speculation = self.options.get("speculative_config")
        named = isinstance(speculation, Mapping) and speculation.get("method") == "draft_model"
        return self.options["speculative_config"].get("model") if named else None

    @property
    def speculates(self) -> bool:
        return any(self.options.get(key) for key in SPECULATION_KEYS)

    @property
    def traits(self) -> Traits:
        sizes = self.compilation("cudagraph_capture_sizes")
        sizes = sizes if isinstance(sizes, list | tuple) else ()
        config = self.options.get("speculative_config")
        length = config.get("num_speculative_tokens") if isinstance(config, Mapping) else None
        length = length if isinstance(length, int) and 0 < length < 64 else _USUAL_DRAFT_LENGTH
        return Traits(
            buckets=tuple(
                size for size in sizes if isinstance(size, int) and 0 < size <= _LARGEST_AIMED_BUCKET
            ),
            draft_length=length if self.speculates else 0,
            serving=self._scheduler if self.serving else None,
            budget=budget if type(budget := self.options.get("max_num_batched_tokens")) is int else 0,
            period=period_in_settings(self.options),
        )

    @property
    def is_lossy(self) -> bool:
        return super().is_lossy or self.options.get("kv_cache_dtype", "auto") != "auto"

    @property
    def _scheduler(self) -> Serving:
        block, budget, blocks = (
            value if type(value := self.options.get(key)) is int and value > 0 else None
            for key in ("block_size", "max_num_batched_tokens", "num_gpu_blocks_override")
        )
        caches = self.options.get("enable_prefix_caching") is not False
        # One block of its pool is never handed out.
        return Serving(
            block or Serving.block, min(budget or UNCUT, UNCUT), blocks and max(1, blocks - 1), caches
        )

    def scheduled(self, serving: Serving) -> "Vllm":
        for key in ("max_num_seqs", "max_num_batched_tokens"):
            if not isinstance(self.options.get(key) or 0, int):
                raise UsageError(f"vllm.{key} must be a whole number, not {self.options[key]!r}")
        options = self.options | {"enable_prefix_caching": serving.prefix_cache}
        if serving.budget < WHOLE:
            rows = min(
                options.get("max_num_seqs") or serving.budget,
                serving.budget // (self.traits.draft_length + 1),
            )
            options |= {
                "enable_chunked_prefill": True,
                "max_num_batched_tokens": serving.budget,
                "max_num_seqs": rows,
            }
        elif own := options.get("max_num_batched_tokens"):
            options["max_num_batched_tokens"] = max(own, UNCUT)
        return replace(self, options=options)

    def compilation(self, name: str) -> Any:
        """One setting of the compilation_config, however that was given."""
        config = self.options.get("compilation_config")
        config = {"mode": config} if isinstance(config, int) else config
        found = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
        return self.options.get(name) if found is None else found

    def own_reference(self) -> Mode:
        """This engine run eagerly and without speculation, since a fault on both sides would cancel."""
        dropped = (*COMPILATION_KEYS, *SPECULATION_KEYS, *self.candidate_only)
        kept = {k: v for k, v in self.options.items() if not any(fnmatchcase(k, each) for each in dropped)}
        options = kept | {"enforce_eager": True} | self.baseline
        return Mode((Vllm(options, env=self.reference_env, force=self.force, proof=self.proof),))

    def compared_settings(self) -> Settings:
        return option_settings(_plain(self.options)) | engine_variables(self.env)

    def switches(self) -> dict[str, Any]:
        switches = variable_switches(self.env)
        for key, value in self.options.items():
            is_table = key in _TABLES and isinstance(value, Mapping)
            switches |= {f"{key}.{name}": item for name, item in value.items()} if is_table else {key: value}
        return switches

    def switched(self, switches: Mapping[str, Any]) -> "Vllm":
        variables, own = split_variables(switches)
        options: dict[str, Any] = {}
        for name, value in own.items():
            key, _, within = name.partition(".")
            table = options.get(key)
            options[key] = {**(table if isinstance(table, dict) else {}), within: value} if within else value
        return Vllm(options, env=variables, force=self.force)

    def preflight(self, spec: RunSpec) -> None:
        require_known_keys(self.options)


def _plain(value: Any) -> Any:
    """A value as plain data, for printing the mode. vLLM still gets the caller's own objects."""
    if isinstance(value, Enum):
        return int(value) if isinstance(value, int) else value.name
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=str)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    return f"<{type(value).__name__}>" if dataclasses.is_dataclass(value) else str(value)


def require_known_keys(options: Mapping[str, Any]) -> None:
    """Reject config keys that vLLM would drop. Its import is slow, so it is done only for a dict."""
    if find_spec("vllm") is None:
        raise Unavailable(f"vLLM is not installed for {sys.executable}; install graphparity beside it")
    for key, class_name in _FILTERED.items():
        if not (isinstance(given := options.get(key), Mapping) and given):
            continue
        if kind := getattr(import_module("vllm.config"), class_name, None):
            known = [field.name for field in dataclasses.fields(kind) if field.init]
            for name in given:
                if name not in known:
                    raise unknown(f"{key} key", name, known)
