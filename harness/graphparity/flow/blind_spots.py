"""The kinds of fault that a check cannot see, weightiest first, each with the flag that would try it."""

from collections.abc import Iterator

from graphparity.base import registry
from graphparity.base.case import FULL_PRECISION, Case
from graphparity.base.check import Check
from graphparity.base.engine import engine_of
from graphparity.base.part import Stage
from graphparity.base.serving import IDLE
from graphparity.flow.side import Side
from graphparity.workloads.shapes import scores_in_step_parts

HALF_KERNELS = "kernels that only half precision uses (--dtype bfloat16)"
COARSE_ROUNDING = "small errors under its coarse rounding (check it unquantized too)"


def blind_spots(check: Check, reference: Side, candidate: Side) -> tuple[str, ...]:
    listed, compared = reference.trace.top_ids.shape[1], check.tally.top_k or 0
    fewer = f"errors beyond the top {compared} tokens (have the candidate list {listed})"
    spots = [fewer] * (compared < listed and not candidate.trace.tokens_only)
    if check.case is None:  # both sides ran elsewhere
        return (*spots, "shapes that the traces lack (`graphparity record` builds a workload)")
    return (*spots, *_of_tolerance(check, reference), *_of_run(check.case, check.dtype, candidate))


def _of_tolerance(check: Check, reference: Side) -> Iterator[str]:
    if check.case and check.case.exact:
        return
    if check.noise is None:
        yield "errors under the fixed tolerance, or in tokens that neither side chose (drop --atol)"
    elif reference.facts.variants or (reference.facts.precision and check.case and check.case.quantization):
        yield COARSE_ROUNDING


def _of_run(case: Case, dtype: str, candidate: Side) -> Iterator[str]:
    mode, features = candidate.mode, candidate.trace.features
    if case.prompts is not None:
        yield "shapes that these prompts lack (drop --prompts)"
    elif case.effort == "quick":
        yield "wide batches and far positions (--effort default)"
    elif mode.at(Stage.STEP) and not scores_in_step_parts(case):
        yield f"prompt scores under {mode.at(Stage.STEP)[0].name} (--effort thorough)"
    if dtype == FULL_PRECISION:
        yield HALF_KERNELS
    if case.device == "cpu" and not engine_of(mode):
        yield "CUDA kernels and graphs (--device cuda)"
    if engine_of(mode):
        chunked = any(
            "chunk" in name.lower() and used not in (False, IDLE) for name, used in features.items()
        )
        yield from ["chunked prefill (the engine's own option)"] * (not chunked)
    elif not mode.at(Stage.SCHEDULE):
        yield f"chunks, prefix hits and preemption (add +{registry.SCHEDULER})"
    if not candidate.workload.updates_weights:
        yield "weight updates" + " (--update-weights)" * (not engine_of(mode))
    yield "reused output buffers"
