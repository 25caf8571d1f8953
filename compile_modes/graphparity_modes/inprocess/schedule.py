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
        carriers = [rows[place] for place in batch.rows]
        for together in [carriers] if self.facts.ragged else _by_length(carriers):
            if batch.scored:
                slots = {row.slot for row in together}
                loop.score_batch(executor, together, [row for row in rows if row.slot in slots])
            else:
                loop.run_batch(executor, together)


def _by_length(rows: Sequence[Row]) -> list[list[Row]]:
    lengths = dict.fromkeys(len(row.request.prompt) for row in rows)
    return [[row for row in rows if len(row.request.prompt) == length] for length in lengths]
