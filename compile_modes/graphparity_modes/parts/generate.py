from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from graphparity import registry
from graphparity.engine import Engine
from graphparity.errors import UsageError
from graphparity.mode import Traits
from graphparity.schema import from_data
from graphparity_modes.parts.compile import Compile

if TYPE_CHECKING:
    from graphparity.runner import RunSpec

_USUAL_DRAFT_LENGTH = 5


@dataclass(frozen=True)
class Generate(Engine):
    """transformers' own generate: a compiled static cache, prompt lookup, or an assistant model."""

    name = "generate"
    example = 'generate(cache_implementation="static"), generate(prompt_lookup_num_tokens=5)'
    runner = "graphparity_modes.engines.generate:GenerateRunner"
    preloads = True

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
    def family(self) -> str:
        return registry.IN_PROCESS_ENGINE

    @property
    def compiles(self) -> bool:
        return "static" in (self.cache_implementation or "") and not self.disable_compile

    @property
    def speculates(self) -> bool:
        return bool(self.prompt_lookup_num_tokens or self.assistant_model)

    @property
    def assistant_options(self) -> dict[str, Any]:
        """transformers reads these from the assistant's own generation config."""
        return {k: v for k, v in self.arguments().items() if "assistant" in k and k != "assistant_model"}

    @property
    def traits(self) -> Traits:
        length = self.prompt_lookup_num_tokens or self.num_assistant_tokens or _USUAL_DRAFT_LENGTH
        return Traits(draft_length=length if self.speculates else 0, costly_shapes=self.compiles)

    def compiler(self) -> Compile:
        """With CompileConfig's default mode, where Inductor can take one."""
        inductor = self.compile_config.get("backend", "inductor") == "inductor"
        default = {"mode": "reduce-overhead"} if inductor and not self.compile_config.get("options") else {}
        return from_data(Compile, default | self.compile_config, "generate.compile_config")

    def preflight(self, spec: "RunSpec") -> None:
        from graphparity_modes.engines.generate import generation_config
        from graphparity_modes.preflight import require_device, require_versions

        require_versions()
        require_device(spec.case.device)
        generation_config(self)
        if self.compiles:
            self.compiler().preflight(spec)
