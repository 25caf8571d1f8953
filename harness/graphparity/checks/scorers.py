"""`compare_scorers`: the usual rule, over scores of the same proposals in place of decoded tokens."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from graphparity.base import registry
from graphparity.base.judgement import Finding, Judgement
from graphparity.base.words import Progress, silent
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.checks.cases import run_case
from graphparity.errors import UsageError, unknown
from graphparity.judges.evidence import judge_evidence
from graphparity.judges.run import Run
from graphparity.judges.tokens import judge_tokens
from graphparity.mode import Mode, Part, Stage
from graphparity.results.check import Check, OpenCheck
from graphparity.results.rerun import changed_flags
from graphparity.results.result import Result
from graphparity.runner import Facts
from graphparity.trace import Guide
from graphparity.workloads.build import Encode
from graphparity.workloads.grid import (
    BATCH_SIZES,
    PROPOSAL_LENGTHS,
    GridCell,
    fill_grid,
    fits_context,
    grid_cells,
)
from graphparity.workloads.text import PASSAGES

DEFAULT_SCORER = "multi-query"
DEFAULT_REFERENCE = "batch-expansion"
SCORER_OPTIONS = ("dtype", "device", "seed", "atol", "top_k", "twin", "trust_remote_code", "timeout")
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
    batch_sizes: Sequence[int] = BATCH_SIZES,
    proposal_lengths: Sequence[int] = PROPOSAL_LENGTHS,
    progress: Progress = silent,
    **options: Any,
) -> Result:
    """Do two scorers give the same probabilities, log-probabilities and token ids? Look at `.ok`.

    A scorer is "multi-query", "batch-expansion", or a module-level function of (target, proposals), given
    itself or as "package.module:name". `options` are those of `check` that are named in SCORER_OPTIONS.
    """
    for key in options.keys() - set(SCORER_OPTIONS):
        raise unknown("option", key, SCORER_OPTIONS)
    axes = {"batch_sizes": batch_sizes, "proposal_lengths": proposal_lengths}
    for name, values in axes.items():
        listed = isinstance(values, Sequence) and len(values) > 0
        if not (listed and all(type(value) is int and 1 <= value <= _LARGEST[name] for value in values)):
            raise UsageError(f"{name} must list whole numbers from 1 to {_LARGEST[name]}, not {values!r}")
    names = {"scorer": _name(scorer), "reference": _name(reference)}
    ours, theirs = (Mode((ScorerPart(name),)) for name in names.values())
    # Every position is scored alike, so none gets decode's wider limit.
    case = Case.build(model=model, modes=[ours], reference=theirs, decode_atol=options.get("atol"), **options)

    fitting: dict[GridCell, bool] = {}  # known once the model has loaded

    def plan(facts: Facts, encode: Encode) -> tuple[Workload, Guide]:
        wanted = grid_cells(batch_sizes, proposal_lengths, facts, case.seed)
        fitting.update((cell, fits_context(cell, facts)) for cell in wanted)
        if not (cells := [cell for cell, fits in fitting.items() if fits]):
            raise UsageError(f"no proposal fits {case.model}'s context of {facts.context}; use another model")
        return fill_grid(cells, encode(["\n\n".join(PASSAGES)])[0], case.seed)

    def close(check: OpenCheck) -> Check:
        """No spec spells a scorer, so a stored case could not be read back."""
        cells, workload = [cell for cell, fits in fitting.items() if fits], check.workload
        placed = tuple(_placed(each, workload, cells) if workload else each for each in check.findings)
        check = replace(check, judgement=replace(check.judgement, findings=placed))
        return replace(check, case=None, rerun=_rerun(check.case or case, names, axes)).close()

    judges = (partial(_judge_by_cell, fitting), judge_evidence)
    return run_case(case, progress, plan=plan, judges=judges, close=close)


def _judge_by_cell(fitting: dict[GridCell, bool], run: Run) -> Judgement:
    """The usual rule, with its coverage stated in terms of the grid's cells."""
    said, cells = judge_tokens(run), [cell for cell, fits in fitting.items() if fits]
    if run.pairs is None:
        return said
    return replace(
        said,
        reached=tuple(cell.name for cell in cells),
        missed=tuple(cell.name for cell in fitting if cell not in cells),
    )


def _placed(finding: Finding, workload: Workload, cells: Sequence[GridCell]) -> Finding:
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
    words += changed_flags(case, set(SCORER_OPTIONS) - {"timeout"})
    return shlex.join(["graphparity", "scorers", case.model, *words])
