"""Calls the candidate again, with other poison around it and with new values, to see what it depends on."""

from dataclasses import replace
from functools import partial

import numpy as np

from graphparity.base.judgement import Finding
from graphparity.errors import CouldNotRun, first_line
from graphparity.ops.compare import Truth, compare_outcomes
from graphparity.ops.outcome import Array, Mask, Outcome, at_element, whole
from graphparity_modes.machine.devices import has_compiler_graphs
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.draws import DrawCollector
from graphparity_modes.ops.guards import FIRST, SECOND, Arena, Surroundings
from graphparity_modes.ops.observe import observe
from graphparity_modes.ops.side import OpCall, OpSide, load, load_all, seeded
from graphparity_modes.triton_kernels.launches import intercept_launches

_WORDS = {
    "nondeterministic": "change from one call to the next",
    "unwritten": "were never written, or come from memory that was not",
    "out-of-bounds read": "depend on memory outside the inputs",
}

_FIX = "if it keeps a packed copy, renew that when the tensor changes"


def second_run(side: OpSide, baseline: OpBaseline, first: OpCall, seed: int, exactly: bool) -> list[Finding]:
    """Findings from calling again. Unless `exactly`, calls may differ if both match the reference."""
    other_seed = seed if baseline.run.drew_random or baseline.options.random else seed + 1

    def changes(surroundings: Surroundings) -> tuple[OpCall, dict[str, Mask]]:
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
        excused = not side.watched and has_compiler_graphs(side.main_device(baseline.arguments))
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


def _finding(kind: str, name: str, mask: Mask, first: OpCall, second: OpCall) -> Finding:
    one, other = _data(first.outcome, name), _data(second.outcome, name)
    if one is None or other is None or not one.shape == other.shape == mask.shape:
        before, after = (run.outcome.values.get(name, "nothing") for run in (first, second))
        return whole(kind, name, f"one call gives {before}, and another {after}")
    sides = {"one call": one, "another": other}
    return at_element(kind, name, int(mask.sum()), _WORDS[kind], int(np.argmax(mask)), sides)


def _data(outcome: Outcome, name: str) -> Array | None:
    return outcome.values[name].data if name in outcome.values else None


def stale_inputs(
    side: OpSide, baseline: OpBaseline, first: OpCall, fresh: OpBaseline, sampler: DrawCollector
) -> tuple[list[Finding], list[str]]:
    """Findings and notes from updating the inputs in place, as a step of training does.

    Made-up values may be outside what the op accepts, so a wrong result alone is no finding. The candidate
    must be seen to ignore an input, or to depend on an earlier call.
    """
    old = baseline.arguments
    new = fresh.arguments
    seed = baseline.options.seed
    random = baseline.options.random
    if random and not first.drew_random:  # no two calls can be made alike
        return [], []
    updated, _ = _after_update(side, old, new, seed)
    if updated.error or not _is_wrong(fresh, updated):
        return [], []
    if _is_wrong(fresh, _after_update(baseline.side, old, new, seed)[0]):  # its arguments carry other state
        return [], []
    before, _ = _after_update(side, old, old, seed)
    for name in observe(None, old).differences(observe(None, new)):
        one = old.copy()
        load(one.tensors()[name], new.tensors()[name])
        if isinstance(single := baseline.with_values(one), str):
            continue
        result, placed = _after_update(side, old, one, seed)
        moved = single.run.outcome.differences(baseline.run.outcome).keys() - {name}
        if not (ignored := moved - result.differences(before).keys()):
            continue
        if random:  # other draws need not mean another distribution
            findings = sampler.compare(side, single, first, (partial(side.call, placed), placed)).findings
        else:
            findings = compare_outcomes(single.expectation, result).findings
        if wrong := sorted(ignored & {finding.tensor for finding in findings}):
            message = f"with new values in it, {wrong[0]} changes in the reference and not in the candidate"
            return [whole("stale", name, f"{message}; {_FIX}")], []
    if random:
        return [], []
    if not _is_wrong(fresh, side.run(new, FIRST, seed).outcome):
        message = "it is right on new tensors, and wrong when the same ones get those values in place"
        return [whole("stale", None, f"{message}; {_FIX}")], []
    return [], [
        "the sides differ on made-up values (the inputs rolled and scaled); try others as replay_inputs"
    ]


def _is_wrong(baseline: OpBaseline, outcome: Outcome) -> bool:
    # It spares the oracle.
    if not compare_outcomes(replace(baseline.expectation, truth=Truth), outcome).findings:
        return False
    try:
        return baseline.options.random or bool(baseline.compare(outcome).findings)
    except CouldNotRun:
        return True


def _after_update(side: OpSide, old: Arguments, new: Arguments, seed: int) -> tuple[Outcome, Arguments]:
    """Call with the old values, write the new ones into the same tensors, and call again."""
    placed = side.place(old, Arena(FIRST, side.guarded))
    targets = {name: tensor.detach() for name, tensor in placed.tensors().items()}
    try:
        for values in (old, new):
            load_all(targets, values)
            with seeded(side.main_device(old), seed), intercept_launches(side.launches):
                output = side.call(placed)
    except Exception as error:
        side.launches.failure = None
        return Outcome(error=first_line(error)), placed
    return observe(output, placed), placed
