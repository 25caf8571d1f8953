"""Finds what a candidate keeps of an input between calls, such as a weight that it packed once."""

from dataclasses import replace
from functools import partial

from graphparity.base.check import Finding
from graphparity.base.errors import CouldNotRun, first_line
from graphparity.ops.compare import Truth, compare
from graphparity.ops.outcome import Outcome, whole
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.draws import Sampler
from graphparity_modes.ops.guards import FIRST, Arena
from graphparity_modes.ops.new_values import load, load_all
from graphparity_modes.ops.observe import observe
from graphparity_modes.ops.side import Run, Side, seeded
from graphparity_modes.triton_kernels.launches import intercept_launches

_FIX = "if it keeps a packed copy, renew that when the tensor changes"


def stale_inputs(
    side: Side, baseline: OpBaseline, first: Run, fresh: OpBaseline, sampler: Sampler
) -> tuple[list[Finding], list[str]]:
    """Findings and notes from updating the inputs in place, as a step of training does.

    Made-up values may be outside what the op accepts, so a wrong result alone is no finding. The candidate
    must be seen to ignore an input, or to depend on an earlier call.
    """
    old, new, seed, random = (
        baseline.arguments,
        fresh.arguments,
        baseline.options.seed,
        baseline.options.random,
    )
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
            findings = compare(single.expectation, result).findings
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
    if not compare(replace(baseline.expectation, truth=Truth), outcome).findings:  # it spares the oracle
        return False
    try:
        return baseline.options.random or bool(baseline.compare(outcome).findings)
    except CouldNotRun:
        return True


def _after_update(side: Side, old: Arguments, new: Arguments, seed: int) -> tuple[Outcome, Arguments]:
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
