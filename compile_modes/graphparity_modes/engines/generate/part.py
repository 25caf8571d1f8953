from dataclasses import dataclass, field
from typing import Any

from graphparity.base.sampling import CUTS, REPETITION, Sampling
from graphparity.base.schema import from_data
from graphparity.engine import Engine
from graphparity.errors import UsageError, first_line
from graphparity.mode import Traits
from graphparity.runner import RunSpec
from graphparity_modes.compile.part import Compile
from graphparity_modes.machine.versions import require_versions

_USUAL_DRAFT_LENGTH = 5
_NOT_IN_CONFIG = ("env", "waive_evidence", "compile_config", "assistant_model")


@dataclass(frozen=True)
class Generate(Engine):
    """transformers' own generate: a compiled static cache, prompt lookup, or an assistant model."""

    name = "generate"
    example = 'generate(cache_implementation="static"), generate(prompt_lookup_num_tokens=5)'
    runner = "graphparity_modes.engines.generate.runner:GenerateRunner"
    preloads = takes_images = True
    script = "graphparity_modes.engines.generate:script.py.txt"
    hunted = (
        'cache_implementation="static", disable_compile=True',
        "use_cache=False",
        "prefill_chunk_size=3",
        "prefill_chunk_size=16",
        "prompt_lookup_num_tokens=3",
        'assistant_model="{model}"',
    )

    # generate's options that choose how to compute. Those that change the answer cannot be checked.
    cache_implementation: str | None = None
    cache_config: dict[str, Any] | None = None
    max_cache_len: int | None = None
    use_cache: bool = True
    prefill_chunk_size: int | None = None
    disable_compile: bool = False
    compile_config: dict[str, Any] = field(default_factory=dict)
    prompt_lookup_num_tokens: int | None = None
    max_matching_ngram_size: int | None = None
    assistant_model: str | None = None
    num_assistant_tokens: int | None = None
    num_assistant_tokens_schedule: str | None = None
    assistant_confidence_threshold: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in vars(self).items():
            if type(value) is int and value < 1:
                raise UsageError(f"generate.{name} must be 1 or more, not {value}")
        if self.compile_config and not self.compiles:
            raise UsageError(
                'generate compiles only with cache_implementation="static" and no disable_compile; '
                "set that, or remove compile_config"
            )
        if self.prompt_lookup_num_tokens and self.assistant_model:
            raise UsageError("generate would ignore assistant_model beside prompt lookup; keep one")
        if self.max_matching_ngram_size and not self.prompt_lookup_num_tokens:
            raise UsageError("generate would ignore max_matching_ngram_size; add prompt_lookup_num_tokens")
        if self.assistant_options and not self.assistant_model:
            raise UsageError(
                f"generate would ignore {next(iter(self.assistant_options))}; add assistant_model"
            )
        self.compiler()

    @property
    def compiles(self) -> bool:
        return "static" in (self.cache_implementation or "") and not self.disable_compile

    @property
    def is_lossy(self) -> bool:
        return self.cache_implementation == "quantized"

    @property
    def speculates(self) -> bool:
        return bool(self.prompt_lookup_num_tokens or self.assistant_model)

    @property
    def draft_model(self) -> str | None:
        return self.assistant_model

    @property
    def assistant_options(self) -> dict[str, Any]:
        """The options that transformers reads from the assistant's own generation config."""
        return {k: v for k, v in self.arguments().items() if "assistant" in k and k != "assistant_model"}

    @property
    def traits(self) -> Traits:
        length = self.prompt_lookup_num_tokens or self.num_assistant_tokens or _USUAL_DRAFT_LENGTH
        return Traits(draft_length=length if self.speculates else 0, costly_shapes=self.compiles)

    def compiler(self) -> Compile:
        """The `compile` part for compile_config, with CompileConfig's default mode if Inductor takes one."""
        inductor = self.compile_config.get("backend", "inductor") == "inductor"
        default = {"mode": "reduce-overhead"} if inductor and not self.compile_config.get("options") else {}
        return from_data(Compile, default | self.compile_config, "generate.compile_config")

    def generation_config(self) -> Any:
        """A greedy GenerationConfig with no end token or penalty, whatever the checkpoint suggests."""
        import transformers

        options = {key: value for key, value in self.arguments().items() if key not in _NOT_IN_CONFIG}
        if self.compiles:
            options["compile_config"] = transformers.CompileConfig()
            options["compile_config"]._compile_all_devices = True  # or a CPU would silently run eagerly
        try:
            return transformers.GenerationConfig(
                **options, do_sample=False, pad_token_id=0, output_logits=True, return_dict_in_generate=True
            )
        except ValueError as error:
            raise UsageError(f"transformers refuses {self}: {first_line(error)}") from None

    def preflight(self, spec: RunSpec) -> None:
        require_versions()
        from graphparity_modes.machine.devices import require_device

        require_device(spec.case.device)
        self.generation_config()
        if self.compiles:
            self.compiler().preflight(spec)


def sampling_config(sampling: Sampling) -> dict[str, Any]:
    """The fields of a GenerationConfig. Its top_k of 0 is none, and its default would be 50."""
    cuts = {name: getattr(sampling, name) for name in CUTS} | {"min_p": sampling.min_p or None}
    fields: dict[str, Any] = cuts | {"do_sample": True} if sampling.temperature else {"do_sample": False}
    fields |= (
        {"sequence_bias": {(token,): by for token, by in sampling.logit_bias}} if sampling.logit_bias else {}
    )
    return fields | ({REPETITION: sampling.repetition_penalty} if REPETITION in sampling.extras else {})
