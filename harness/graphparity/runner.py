"""A runner executes a workload in a worker and returns a trace. It judges nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

from graphparity.base import registry
from graphparity.base.inputs import ImageForm
from graphparity.base.sampling import Sampling
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.mode import Mode
from graphparity.trace import Guide, Trace

UNKNOWN_VOCABULARY = 2**31  # for a server that does not say


@dataclass(frozen=True)
class RunSpec:
    """One side of a case: what a runner is built from."""

    case: Case
    mode: Mode
    variant: str | None = None  # a harmless change from `Facts.variants`, to measure noise by
    role: Literal["reference", "candidate", "oracle"] = "candidate"
    # Asked between batches, with the trace so far. A runner may stop once it says yes, and need not ask.
    until: Callable[[Trace], bool] | None = None
    twin: bool = False  # it repeats in float32 a check that has just run
    precision: str | None = None  # for the oracle: measure the noise of this, and not of the case's dtype

    @property
    def name(self) -> str:
        if self.variant:
            return f"the {self.role} with {self.variant}"
        return "the oracle" if self.role == "oracle" else f"the {self.role} ({self.mode})"


@dataclass(frozen=True)
class Facts:
    """Properties of a loaded model, as its runner reports them."""

    vocabulary: int
    context: int
    windows: tuple[int, ...] = ()
    weight_count: int = 0
    free_memory: int | None = None  # bytes on the device, were this model unloaded
    # Where there are any, noise is measured by these harmless changes instead of by the oracle.
    variants: tuple[str, ...] = ()
    provenance: dict[str, Any] = field(default_factory=dict)
    engine: str = registry.IN_PROCESS_ENGINE
    fallback_variants: tuple[str, ...] = ()  # the same as `variants`, where the oracle proves unable to run
    precision: str | None = None  # the dtype of its coarsest rounding, where the case does not decide that
    unmeasurable: str | None = None  # why nothing at hand can measure its noise
    largest_batch: int | None = None  # it runs a larger batch in pieces
    reloads_weights: bool = False  # it honours `Batch.reload_weights`
    spelling: tuple[int, ...] = ()  # one sentence's token ids, to tell tokenizers apart; the flow fills it in
    scores_prompts: bool = False  # it honours `Batch.scored`
    landmarks: tuple[int, ...] = ()  # the positions, besides windows, at which its config changes behaviour
    # From this position on, its own code gives a whole call another rotary table, near rows included.
    table_switch: int | None = None
    recurrent: bool = False  # some layers keep a state in place of keys and values
    own_cache: bool = False  # the model keeps its cache itself, by slot, so nothing can page it or fill it in
    ragged: bool = True  # the rows of a call may stand at different positions
    forms_batches: bool = False  # its own scheduler decides what shares a step, so only paths show that
    remote: bool = False  # it was started elsewhere, so its model may be too large for an oracle here
    samples: bool = False  # it honours `Request.sampling`
    # A dtype or a scheme, if an engine shows it. It counts against other engines.
    computes_in: str | None = None
    changed_weights: bool = False  # a reference's patches gave it other weights, as by quantizing them
    # If its options round more than its dtype: a runner that does so plainly.
    plain_rounding: str | None = None
    tempers_logprobs: bool = False  # a sampled request's log-probabilities come after its temperature
    abilities: tuple[str, ...] = ()  # of those in base/inputs.py, and the sampling settings beyond the cuts
    penalises_prompt: tuple[str, ...] = Sampling.on_prompt  # the penalties that count a prompt's tokens
    image_forms: tuple[ImageForm, ...] = ()  # of a vision-language model that images can be made for
    has_vision: bool = False
    budget: int = 0  # tokens in one of its steps, if it cuts longer prompts


class Runner(Protocol):
    """Runs a workload on one side. It is constructed from a `RunSpec`, in a fresh worker."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

    def describe(self) -> Facts: ...

    def encode(self, prompts: Sequence[str]) -> list[list[int]]: ...

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]: ...

    def run(self, workload: Workload, guide: Guide | None) -> Trace: ...
