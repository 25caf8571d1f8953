"""The gate's unit of work: one case, with all of its modes, which share a reference, and its golden file."""

from dataclasses import dataclass

from graphparity.baseline import Baselines
from graphparity.config.matrix import Entry
from graphparity.errors import CouldNotRun
from graphparity.flow import not_run
from graphparity.gate.rows import Row, Status
from graphparity.gate.run import run_entry
from graphparity.golden.target import OpTarget, Target
from graphparity.ops.entry import OpEntry
from graphparity.workers.worker import Progress


@dataclass(frozen=True)
class Task:
    entry: Entry | OpEntry
    target: Target | OpTarget | None = None

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def timeout(self) -> float:
        return self.entry.timeout if isinstance(self.entry, OpEntry) else self.entry.case.timeout

    def run(self, progress: Progress, baselines: Baselines | None = None) -> list[Row]:
        return list(run_entry(self.entry, self.target, baselines or Baselines(), progress))

    def not_run(self, failure: CouldNotRun) -> list[Row]:
        """Neither a known failure nor --skip-unavailable excuses a case that was lost."""
        entry, failure = self.entry, CouldNotRun(failure.reason, failure.output)
        if isinstance(entry, OpEntry):
            checks = [entry.not_run(failure)]
        else:
            checks = [not_run(entry.case, mode, failure) for mode in entry.case.modes]
        return [Row(self.name, check, Status.UNVERIFIED) for check in checks]

    def golden_bytes(self) -> bytes | None:
        """None where there is no file to read."""
        try:
            return self.target.path.read_bytes() if self.target else None
        except OSError:
            return None
