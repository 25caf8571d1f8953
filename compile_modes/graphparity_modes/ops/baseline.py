"""What the reference does with one set of inputs, and whether it can be trusted."""

from dataclasses import replace
from functools import cache

import numpy as np

from graphparity.errors import CouldNotRun
from graphparity.ops.api import OpOptions
from graphparity.ops.compare import VALUE_KINDS, Expectation, OpComparison, Truth, compare_outcomes
from graphparity.ops.outcome import Mask, Outcome
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.guards import FIRST, SECOND
from graphparity_modes.ops.observe import format_of
from graphparity_modes.ops.oracle import measure_truth
from graphparity_modes.ops.side import OpCall, OpSide
from graphparity_modes.ops.ties import tie_breaks


class OpBaseline:
    def __init__(self, side: OpSide, arguments: Arguments, options: OpOptions) -> None:
        self.side, self.arguments, self.options, self._seed = side, arguments, options, options.seed
        self.notes: list[str] = []
        self.run = side.run(arguments, FIRST, self._seed)
        if self.run.watch.restrides and not side.owns_gaps:
            side.owns_gaps = True
            self.run = side.run(arguments, FIRST, self._seed)
        if self.run.faults:
            raise CouldNotRun(f"the reference itself leaves its bounds: {self.run.faults[0].message}")
        dtypes = self.run.watch.dtypes | {tensor.dtype for tensor in arguments.tensors().values()}
        self.expectation = Expectation(
            self.run.outcome,
            options.fixed,
            cache(self._measure_truth),
            coarsest=max((format_of(x).roundoff for x in dtypes if x.is_floating_point), default=0.0),
        )
        second = side.run(arguments, replace(FIRST, fresh=SECOND.fresh), self._seed)
        self.reused = self.run.shared_with(second)
        undefined = {} if options.random else self._unwritten(second.outcome)
        lent = {name: np.array(True) for name in side.lent}
        self.expectation = replace(self.expectation, undefined=undefined | lent)

    def with_values(self, arguments: Arguments) -> "OpBaseline | str":
        """The baseline on other values, or why the reference refuses them."""
        try:
            other = OpBaseline(self.side, arguments, self.options)
        except CouldNotRun as failure:
            return failure.reason
        return other.run.outcome.error or other

    def compare(self, outcome: Outcome, run: OpCall | None = None) -> OpComparison:
        """Compare one call. The candidate's `run`, if given, may show how it broke ties."""
        if self.options.random:  # one draw says nothing of the values
            found = compare_outcomes(replace(self.expectation, truth=Truth), outcome).findings
            return OpComparison(tuple(finding for finding in found if finding.kind not in VALUE_KINDS))
        comparison = compare_outcomes(self.expectation, outcome)
        kinds = {finding.kind for finding in comparison.findings}
        if not kinds or not kinds <= set(VALUE_KINDS):
            return comparison
        if self.run.watch.choices and (tied := self._with_other_ties(outcome, run)):
            return tied
        if self.run.drew_random:
            raise CouldNotRun(
                "the reference draws random numbers, and the candidate need not draw the same; "
                "pass random=True to compare distributions, or pass the numbers in as an argument"
            )
        return comparison

    def _with_other_ties(self, outcome: Outcome, run: OpCall | None) -> OpComparison | None:
        """A clean comparison with the reference as it would be, had it broken its exact ties another way."""
        tried = [self.run.outcome]
        for ties, is_dictated in tie_breaks(run.watch.choices if run else [], outcome):
            side = replace(self.side, ties=ties)
            result = side.run(self.arguments, FIRST, self._seed).outcome
            if result.error or not all(map(result.differences, tried)):
                continue
            other, changed = OpBaseline(side, self.arguments, self.options), result.differences(tried[0])
            comparison = compare_outcomes(other.expectation, outcome)
            # A tie that only rounding made is no licence for any answer at all.
            if comparison.findings:
                tried.append(result)
            elif not (is_dictated or self.options.fixed) or self._differs_in_float64(other, changed):
                count = sum(int(mask.sum()) for mask in changed.values())
                return replace(comparison, tally=replace(comparison.tally, ties=count), coarse=())
        return None

    def _differs_in_float64(self, other: "OpBaseline", changed: dict[str, Mask]) -> bool:
        ours, theirs = self.expectation.truth().exact, other.expectation.truth().exact
        return any(
            not np.array_equal(ours[name], theirs[name]) for name in changed.keys() & ours & theirs.keys()
        )

    def _measure_truth(self) -> Truth:
        try:
            return measure_truth(self.side, self.arguments, self.run.outcome, self._seed)
        except CouldNotRun as failure:
            self.notes.append(
                f"the reference does not run in float64 ({failure}), so the tolerance follows the dtype alone"
            )
            return Truth()

    def _unwritten(self, second: Outcome) -> dict[str, Mask]:
        """Masks of what the reference leaves uninitialised, like padding rows. Any value there is right."""
        first = self.run.outcome
        if not (differences := first.differences(second)):
            return {}
        if first.differences(self.side.run(self.arguments, FIRST, self._seed).outcome):
            if compare_outcomes(replace(self.expectation, truth=Truth), second).findings:
                raise CouldNotRun(
                    f"the reference gives another {next(iter(differences))} each time; "
                    "pass whatever state it keeps as an argument, or random=True if it draws"
                )
            return {}
        for name, mask in differences.items():
            if mask.all():
                raise CouldNotRun(f"the reference's {name} is all uninitialised memory; write to it")
            self.notes.append(
                f"not compared: {mask.sum()} elements of {name} that the reference leaves unwritten"
            )
        return differences
