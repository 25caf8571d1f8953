"""`compare_scorers`: the usual rule, over scores of the same proposals in place of decoded tokens."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphparity.base import registry
from graphparity.base.case import Case
from graphparity.base.check import Check, Coverage, Finding
from graphparity.base.errors import UsageError, unknown
from graphparity.base.mode import Mode
from graphparity.base.part import Part, Stage
from graphparity.base.rerun import changed_flags
from graphparity.base.result import Result
from graphparity.base.runner import Facts
from graphparity.base.trace import Guide
from graphparity.base.workload import Workload
from graphparity.flow.run import run_case
from graphparity.flow.twin import TWIN
from graphparity.scorers import grid
from graphparity.workers.worker import Progress, silent
from graphparity.workloads.build import Encode
from graphparity.workloads.text import PASSAGES

DEFAULT_SCORER = "multi-query"
DEFAULT_REFERENCE = "batch-expansion"
OPTIONS = ("dtype", "device", "seed", "atol", "top_k", "twin", "trust_remote_code", "timeout")
_LARGEST = {"batch_sizes": 256, "proposal_lengths": 32}


@dataclass(frozen=True)
class ScorerPart(Part):
    """The part that runs a scorer. No spec names it: it needs proposals, not an ordinary workload."""

    name = "scorer"
    stage = Stage.LOOP
    _unnamed = "which"
    runner = registry.SCORER_RUNNER

    which: str


def compare_scorers(
    model: str | os.PathLike[str],
    scorer: str | Callable[..., Any] = DEFAULT_SCORER,
    reference: str | Callable[..., Any] = DEFAULT_REFERENCE,
    *,
    batch_sizes: Sequence[int] = grid.BATCH_SIZES,
    proposal_lengths: Sequence[int] = grid.PROPOSAL_LENGTHS,
    progress: Progress = silent,
    **options: Any,
) -> Result:
    """Do two scorers give the same probabilities, log-probabilities and token ids? Look at `.ok`.

    A scorer is "multi-query", "batch-expansion", or a module-level function of (target, proposals), given
    itself or as "package.module:name". `options` are those of `check` that are named in OPTIONS.
    """
    for key in options.keys() - set(OPTIONS):
        raise unknown("option", key, OPTIONS)
    axes = {"batch_sizes": batch_sizes, "proposal_lengths": proposal_lengths}
    for name, values in axes.items():
        listed = isinstance(values, Sequence) and len(values) > 0
        if not (listed and all(type(value) is int and 1 <= value <= _LARGEST[name] for value in values)):
            raise UsageError(f"{name} must list whole numbers from 1 to {_LARGEST[name]}, not {values!r}")
    names = {"scorer": _name(scorer), "reference": _name(reference)}
    ours, theirs = (Mode((ScorerPart(name),)) for name in names.values())
    # Every position is scored alike, so none gets decode's wider limit.
    case = Case.build(model=model, modes=[ours], reference=theirs, decode_atol=options.get("atol"), **options)

    fitting: dict[grid.Cell, bool] = {}  # known once the model has loaded

    def plan(facts: Facts, encode: Encode) -> tuple[Workload, Guide]:
        wanted = grid.cells(batch_sizes, proposal_lengths, facts, case.seed)
        fitting.update((cell, grid.fits(cell, facts)) for cell in wanted)
        if not (cells := [cell for cell, fits in fitting.items() if fits]):
            raise UsageError(f"no proposal fits {case.model}'s context of {facts.context}; use another model")
        return grid.fill(cells, encode(["\n\n".join(PASSAGES)])[0], case.seed)

    return Result(
        tuple(
            # No spec spells a scorer, so a stored case could not be read back.
            replace(_by_cell(check, fitting), case=None, rerun=_rerun(check.case or case, names, axes))
            for check in run_case(case, progress, plan=plan).checks
        )
    )


def _by_cell(check: Check, fitting: dict[grid.Cell, bool]) -> Check:
    """The check with its findings and coverage restated in terms of the grid's cells."""
    if check.workload is None or not check.tally.steps:
        return check
    cells = [cell for cell, fits in fitting.items() if fits]
    reached, missed = (
        [name for name in names if name.startswith(TWIN)]
        for names in (check.coverage.reached, check.coverage.missed)
    )
    coverage = Coverage(
        (*(cell.name for cell in cells), *reached),
        (*missed, *(cell.name for cell in fitting if cell not in cells)),
    )
    findings = tuple(_placed(finding, check.workload, cells) for finding in check.findings)
    return replace(check, findings=findings, coverage=coverage)


def _placed(finding: Finding, workload: Workload, cells: Sequence[grid.Cell]) -> Finding:
    for (numbers, _), cell in zip(workload.numbered(), cells, strict=True):
        if finding.request is not None and finding.request in numbers:
            context, proposed = cell.rows[row := finding.request - numbers.start]
            seat = f"row {row}, with a context of {context}, after {finding.step} of {proposed} proposed"
            kind = finding.kind.removeprefix("prefill-").removeprefix("decode-")  # a scorer has neither
            return replace(finding, kind=kind, place=f"{cell.name}: {seat}")
    return finding


def _name(scorer: str | Callable[..., Any]) -> str:
    if isinstance(scorer, str):
        return scorer
    module, name = getattr(scorer, "__module__", None), getattr(scorer, "__qualname__", "<")
    if "<" in name or module in (None, "__main__"):
        raise UsageError(
            "a scorer runs in a worker, which imports it; define it at the top of an importable module"
        )
    return f"{module}:{name}"


def _rerun(case: Case, names: dict[str, str], axes: dict[str, Sequence[int]]) -> str:
    own = names | {name: ",".join(map(str, values)) for name, values in axes.items()}
    words = [word for name, value in own.items() for word in (f"--{name.replace('_', '-')}", value)]
    words += changed_flags(case, ("dtype", "device", "atol", "top_k", "seed"))
    return shlex.join(["graphparity", "scorers", case.model, *words])
