"""Call the candidate again with other poison around it. If anything changes, find out what it depended on."""

from dataclasses import replace

import numpy as np

from graphparity.base.check import Finding
from graphparity.ops.outcome import Array, Mask, Outcome, at_element, whole
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.guards import FIRST, SECOND, Surroundings
from graphparity_modes.ops.side import Run, Side

_WORDS = {
    "nondeterministic": "change from one call to the next",
    "unwritten": "were never written, or come from memory that was not",
    "out-of-bounds read": "depend on memory outside the inputs",
}


def second_run(side: Side, baseline: OpBaseline, first: Run, seed: int, exactly: bool) -> list[Finding]:
    """Findings from calling again. Unless `exactly`, calls may differ if both match the reference."""
    other_seed = seed if baseline.run.drew_random or baseline.options.random else seed + 1

    def changes(surroundings: Surroundings) -> tuple[Run, dict[str, Mask]]:
        run = side.run(baseline.arguments, surroundings, other_seed)
        masks = first.outcome.differences(run.outcome)
        for name, undefined in baseline.expectation.undefined.items():
            if name in masks and masks[name].shape == undefined.shape:
                masks[name] = masks[name] & ~undefined
        return run, {name: mask for name, mask in masks.items() if mask.any()}

    def nondeterministic() -> list[Finding]:
        if baseline.options.random:
            return []
        findings = [_finding("nondeterministic", name, mask, first, second) for name, mask in changed.items()]
        if baseline.compare(first.outcome).findings or baseline.compare(second.outcome).findings:
            return findings
        hint = "; both are within the tolerance, which deterministic=False accepts"
        return [replace(finding, message=finding.message + hint) for finding in findings if exactly]

    second, changed = changes(SECOND)
    if second.faults:
        return [] if first.faults else list(second.faults)
    if baseline.options.random and not first.drew_random:  # no seed makes it repeat itself
        changed = {}
    if not changed:
        # Inductor's CUDA graphs reuse their outputs by design.
        excused = not side.watched and side.main_device(baseline.arguments).type == "cuda"
        reused = set() if excused else first.shared_with(second) - baseline.reused
        message = "each call returns the same memory, so the next call overwrites this one's"
        return [whole("aliasing", name, message) for name in sorted(reused)]
    if second.outcome.error:
        return [whole("exception", None, f"on a second call, the candidate raised {second.outcome.error}")]
    # Twice, or state that alternates would pass for a fault of memory.
    if changes(FIRST)[1] or changes(FIRST)[1]:
        return nondeterministic()
    only_fresh, from_fresh = changes(replace(FIRST, fresh=SECOND.fresh))
    from_outside = changes(replace(SECOND, fresh=FIRST.fresh))[1]
    if not from_fresh and not from_outside:  # it happened once, and no poison brings it back
        return nondeterministic()
    return [
        *(_finding("unwritten", name, mask, first, only_fresh) for name, mask in from_fresh.items()),
        *(_finding("out-of-bounds read", name, mask, first, second) for name, mask in from_outside.items()),
    ]


def _finding(kind: str, name: str, mask: Mask, first: Run, second: Run) -> Finding:
    one, other = _data(first.outcome, name), _data(second.outcome, name)
    if one is None or other is None or not one.shape == other.shape == mask.shape:
        before, after = (run.outcome.values.get(name, "nothing") for run in (first, second))
        return whole(kind, name, f"one call gives {before}, and another {after}")
    sides = {"one call": one, "another": other}
    return at_element(kind, name, int(mask.sum()), _WORDS[kind], int(np.argmax(mask)), sides)


def _data(outcome: Outcome, name: str) -> Array | None:
    return outcome.values[name].data if name in outcome.values else None
