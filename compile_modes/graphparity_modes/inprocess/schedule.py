"""The plain schedule: each batch is prefilled whole, and then decoded to its end."""

from collections.abc import Sequence

from graphparity.base.runner import Facts
from graphparity.base.workload import Batch, Workload
from graphparity_modes.inprocess.executor import Executor, Layout
from graphparity_modes.inprocess.loop import PlainLoop
from graphparity_modes.inprocess.row import Row


class BatchByBatch:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts

    def lay_out(self, layout: Layout, workload: Workload) -> Layout:
        """The layout, with the cache that this schedule needs."""
        return layout

    def forget(self) -> None:
        """A hook that is called when the weights have changed."""

    def run(self, executor: Executor, loop: PlainLoop, batch: Batch, rows: Sequence[Row]) -> None:
        if batch.scored:
            loop.score_batch(executor, [rows[place] for place in batch.rows], rows)
        else:
            loop.run_batch(executor, rows)
