"""An engine's noise where no oracle can run: from two arrangements that leave the judged one out."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from graphparity.base.case import Case
from graphparity.base.errors import CouldNotRun
from graphparity.base.trace import Trace
from graphparity.base.workload import Workload
from graphparity.flow.measuring import by_samples
from graphparity.flow.side import Side
from graphparity.invariance.relations import Arranged, Relation, in_one_prefill, one_at_a_time
from graphparity.rule.tolerance import Measured


class OwnNoise:
    """Each step is sent as a prefill of its own: alone, and beside its request's others.

    A fault in decode widens the limit of the other relations, and a fault in batching that of
    prefill-or-decode. So neither can hide from its own relation.
    """

    def __init__(self, case: Case, baseline: Side, run: Callable[[Arranged], Trace]) -> None:
        self._case, self._baseline, self._run = case, baseline, run
        self._prefills = in_one_prefill(baseline.workload, baseline.guide())

    def of(self, relation: Relation) -> Measured:
        if relation.decodes:
            return by_samples(
                self._case, self._baseline, [self._alone], "the baseline against each step as a prefill"
            )
        source = "each step as a prefill, alone against batched"
        return by_samples(self._case, self._baseline, [self._batched], source, around=self._alone)

    def may_be_rounding(self, relation: Relation, trace: Trace) -> bool:
        """Whether nothing was measured, since no number moved, and this run may be rounding alone."""
        if not trace.forced or any(level.worst for level in self.of(relation).noise.levels.values()):
            return False
        try:
            by_samples(self._case, self._baseline, [trace], relation.name)
        except CouldNotRun:
            return False
        return True

    @cached_property
    def _alone(self) -> Trace:
        return self._run(replace(self._prefills, workload=one_at_a_time(self._prefills.workload)))

    @cached_property
    def _batched(self) -> Trace:
        batches = tuple(replace(batch, scored=False) for batch in self._prefills.workload.batches)
        return self._run(replace(self._prefills, workload=Workload(batches)))
