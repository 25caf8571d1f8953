from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from graphparity.base.serving import Serving
from graphparity.engine import Engine
from graphparity.errors import Unavailable, UsageError
from graphparity.mode import Traits
from graphparity.runner import RunSpec
from graphparity_modes.machine.versions import require_versions

# Logits are read on the host after each step, which a graph or a second stream would hide.
_WATCHABLE = {"use_cuda_graph": False, "use_async_batching": False}
_SCRIPT_BLOCKS = 512
_LARGEST_BUDGET = 2048  # it allocates buffers for all of it


@dataclass(frozen=True)
class GenerateBatch(Engine):
    """transformers' continuous batching: its own scheduler, paged cache and prefix sharing."""

    name = "generate_batch"
    example = "generate_batch(page_size=16, max_batch_tokens=48, num_blocks=None)"
    runner = "graphparity_modes.engines.generate_batch.runner:GenerateBatchRunner"
    preloads = True
    script = "graphparity_modes.engines.generate_batch:script.py.txt"
    hunted = (
        "page_size=4",
        "max_batch_tokens=7",
        "max_requests_per_batch=2",
        "allow_block_sharing=False",
        'scheduler_type="prefill_first"',
    )

    # Fields of its ContinuousBatchingConfig. The first two are small here, so that short prompts are cut.
    page_size: int = Serving.block
    max_batch_tokens: int = Serving.budget
    num_blocks: int | None = None  # by default, room for the whole workload
    max_requests_per_batch: int | None = None
    allow_block_sharing: bool = True
    scheduler_type: Literal["fifo", "prefill_first"] = "fifo"
    auto_switch_to_flash: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in vars(self).items():
            if type(value) is int and value < 1:
                raise UsageError(f"generate_batch.{name} must be 1 or more, not {value}")

    @property
    def serving(self) -> Serving:
        # It wants room for the token that a request is about to emit.
        blocks = self.num_blocks and max(1, self.num_blocks - 1)
        return Serving(self.page_size, self.max_batch_tokens, blocks, self.allow_block_sharing)

    @property
    def traits(self) -> Traits:
        return Traits(serving=self.serving)

    def scheduled(self, serving: Serving) -> "GenerateBatch":
        budget = min(serving.budget, _LARGEST_BUDGET)
        return replace(
            self, max_batch_tokens=budget, allow_block_sharing=serving.prefix_cache, num_blocks=None
        )

    def script_settings(self, blocks: int = _SCRIPT_BLOCKS) -> dict[str, Any]:
        own = {field.name for field in fields(self)} - {field.name for field in fields(Engine)}
        return (
            {name: getattr(self, name) for name in own}
            | {"num_blocks": self.num_blocks or blocks}
            | _WATCHABLE
        )

    def config(self, blocks: int) -> Any:
        import transformers

        try:
            return transformers.ContinuousBatchingConfig(**self.script_settings(blocks))
        except (AttributeError, TypeError) as error:
            version = transformers.__version__
            raise Unavailable(
                f"transformers {version} batches in another way ({error}); upgrade it"
            ) from None

    def preflight(self, spec: RunSpec) -> None:
        require_versions()
        from graphparity_modes.machine.devices import require_device

        require_device(spec.case.device)
        self.config(blocks=1)
