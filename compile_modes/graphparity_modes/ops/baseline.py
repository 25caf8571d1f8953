"""What the reference does with one set of inputs, and whether it can be trusted."""

from dataclasses import replace
from functools import cache

from graphparity.base.errors import CouldNotRun
from graphparity.ops.case import OpOptions
from graphparity.ops.compare import VALUE_KINDS, Comparison, Expectation, Truth, compare
from graphparity.ops.outcome import Mask, Outcome
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.guards import FIRST, SECOND
from graphparity_modes.ops.observe import format_of
from graphparity_modes.ops.oracle import measure_truth
from graphparity_modes.ops.side import Side


class OpBaseline:
    def __init__(self, side: Side, arguments: Arguments, options: OpOptions) -> None:
        self.side, self.arguments, self._seed = side, arguments, options.seed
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
        self.expectation = replace(self.expectation, undefined=self._unwritten(second.outcome))

    def compare(self, outcome: Outcome) -> Comparison:
        comparison = compare(self.expectation, outcome)
        kinds = {finding.kind for finding in comparison.findings}
        if self.run.drew_random and kinds and kinds <= set(VALUE_KINDS):
            raise CouldNotRun(
                "the reference draws random numbers, and the candidate need not draw the same; "
                "pass them in as an argument"
            )
        return comparison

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
            if compare(replace(self.expectation, truth=Truth), second).findings:
                raise CouldNotRun(
                    f"the reference gives another {next(iter(differences))} each time; "
                    "pass whatever state it keeps as an argument"
                )
            return {}
        for name, mask in differences.items():
            if mask.all():
                raise CouldNotRun(f"the reference's {name} is all uninitialised memory; write to it")
            self.notes.append(
                f"not compared: {mask.sum()} elements of {name} that the reference leaves unwritten"
            )
        return differences
