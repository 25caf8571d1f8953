"""Whether a verdict on a device can be trusted: harmless changes must pass, and faults be caught."""

from collections.abc import Iterator, Sequence

from graphparity.audit import Audit, Detection, run_audit
from graphparity.base.precisions import DTYPES, FULL_PRECISION
from graphparity.base.words import Progress, within
from graphparity.checks.api import make_case
from graphparity.results.check import Verdict
from graphparity.results.result import Result

_HARMLESS = ("unfused-attention", "split-keys", "rows-alone", "split-matmul", "fused-norms")
_FAULTS = ("decode-position-off-by-one", "tail-of-tile-16-dropped", "runner-up-emitted", "stale-padding")
_FINE_FAULTS = ("wrong-epsilon", "attention-scale", "hidden-downcast", "frozen-length")


def check_self(device: str, mode: str, progress: Progress) -> list[Audit]:
    """One audit in each dtype. Half precision has no twin here, so that its own limits are tried."""
    return [
        run_audit(
            make_case(
                "tiny:llama", mode, device=device, dtype=dtype, effort="quick", twin=False, cache=False
            ),
            _HARMLESS + _FAULTS + _FINE_FAULTS * (dtype == FULL_PRECISION),
            within(dtype, progress),
            with_fixed_rule=False,
        )
        for dtype in DTYPES
    ]


def self_check_lines(audits: Sequence[Audit]) -> Iterator[str]:
    worst = 0.0
    for audit in audits:
        if not (clean := Result(audit.clean)).ok:
            yield from str(clean).splitlines()
            continue
        harmless, faults = audit.applicable(harmless=True), audit.applicable(harmless=False)
        margin = max([audit.clean[0].tally.margin, *(trial.margin or 0 for trial in harmless)])
        quiet = sum(trial.measured is Detection.QUIET for trial in harmless)
        caught = sum(trial.measured is Detection.CAUGHT for trial in faults)
        worst = max(worst, margin)
        yield (
            f"{audit.clean[0].dtype:<9} {quiet} of {len(harmless)} harmless changes pass, the worst at "
            f"{margin:.0%} of its limit; {caught} of {len(faults)} faults are caught"
        )
        for trial in (*harmless, *faults):
            if trial.measured not in (Detection.QUIET, Detection.CAUGHT):
                yield f"  {trial.measured.upper()}: --mode '{trial.mode}' {trial.reason}".rstrip()
    yield {
        Verdict.PASS: f"PASS  The limits hold on this device. The worst margin is {worst:.0%} of its limit.",
        Verdict.MISMATCH: "MISMATCH  Do not trust a verdict on this device until these are explained.",
        Verdict.UNVERIFIED: "UNVERIFIED  Some of the checks could not run on this device.",
    }[Verdict.worst(audit.verdict for audit in audits)]
