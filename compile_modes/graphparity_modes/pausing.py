"""The in-process runner, paused after each batch so that its caller can stop early."""

from graphparity.trace import Guide, Step, Trace
from graphparity.workloads.workload import Workload
from graphparity_modes.runner import ModelRunner


class PausingRunner(ModelRunner):
    def start(self, workload: Workload, guide: Guide | None) -> None:
        self._batches = self.run_batches(workload, guide)
        self._requests: list[list[Step]] = []

    def advance(self) -> Trace:
        """Run one more batch, and return the trace so far."""
        self._requests += next(self._batches)
        return self.trace(self._requests)

    def finish(self) -> Trace:
        """Run the rest to its very end, where a loop says what it never tested."""
        return self.trace([*self._requests, *(steps for batch in self._batches for steps in batch)])
