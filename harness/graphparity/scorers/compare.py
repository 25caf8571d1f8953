"""`compare_scorers`: the usual rule, over scores of the same proposals in place of decoded tokens."""

import os
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from graphparity import registry
from graphparity.baseline import Baseline
from graphparity.case import FULL_PRECISION, Case
from graphparity.errors import CouldNotRun, UsageError, unknown
from graphparity.flow import judge, not_run
from graphparity.mode import Mode
from graphparity.result import Check, Coverage, Finding, Result
from graphparity.rule.compare import MAX_FINDINGS, unfit_reference
from graphparity.rule.noise import measure_noise
from graphparity.rule.tolerance import Measured, fixed_tolerance
from graphparity.runner import Facts, RunSpec
from graphparity.scorers import grid
from graphparity.scorers.side import DEFAULT_REFERENCE, DEFAULT_SCORER, ScorerPart
from graphparity.trace import Guide, Trace
from graphparity.twin import with_twin
from graphparity.workers.worker import Progress, open_runner, silent
from graphparity.workloads.text import PASSAGES
from graphparity.workloads.workload import Workload

OPTIONS = ("dtype", "device", "seed", "atol", "top_k", "twin", "trust_remote_code", "timeout")
_LARGEST = {"batch_sizes": 256, "proposal_lengths": 32}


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

    facts: list[Facts] = []  # of each run's model, once it has loaded

    def run(case: Case, progress: Progress) -> Check:
        started = time.monotonic()
        try:
            check, loaded = _compare(case, batch_sizes, proposal_lengths, progress)
            facts.append(loaded)
        except CouldNotRun as failure:
            check = not_run(case, ours, failure)
        seconds = round(time.monotonic() - started, 2)
        # No spec spells a scorer, so a stored case could not be read back.
        return replace(check, case=None, rerun=_rerun(case, names, axes), seconds=seconds)

    first = run(case, progress)
    if case.dtype == FULL_PRECISION or not first.tally.steps:
        return Result((first,))
    return Result(tuple(with_twin(first, case, facts[0], ours, run, progress)))


def _compare(
    case: Case, sizes: Sequence[int], lengths: Sequence[int], progress: Progress
) -> tuple[Check, Facts]:
    with open_runner(RunSpec(case, case.reference), "the reference scorer", progress) as runner:
        facts: Facts = runner.ask("describe")
        wanted = grid.cells(sizes, lengths, facts, case.seed)
        if not (cells := [cell for cell in wanted if grid.fits(cell, facts)]):
            raise UsageError(f"no proposal fits {case.model}'s context of {facts.context}; use another model")
        workload, proposed = grid.fill(cells, runner.ask("encode", ["\n\n".join(PASSAGES)])[0], case.seed)
        expected, inconsistent = runner.ask("score", workload, proposed, False)
    if problem := unfit_reference(workload, expected):
        raise CouldNotRun(problem)
    proposed = replace(proposed, probes=expected.top_ids)
    tolerance = fixed_tolerance(case) or _measure(case, workload, expected, proposed, progress)
    with open_runner(RunSpec(case, case.modes[0]), "the scorer", progress) as runner:
        actual, findings = runner.ask("score", workload, proposed, True)
    baseline = Baseline(workload, facts, expected, tolerance, tuple(findings + inconsistent)[:MAX_FINDINGS])
    check = judge(case, case.modes[0], baseline, actual, facts)
    coverage = Coverage(
        reached=tuple(cell.name for cell in cells),
        missed=tuple(cell.name for cell in wanted if cell not in cells),
    )
    placed = tuple(_placed(finding, workload, cells) for finding in check.findings)
    return replace(check, findings=placed, coverage=coverage), facts


def _measure(case: Case, workload: Workload, expected: Trace, guide: Guide, progress: Progress) -> Measured:
    with open_runner(RunSpec(case, Mode()), "the oracle", progress, registry.ORACLE_RUNNER) as runner:
        source = f"the reference scorer against a {runner.ask('describe').provenance['dtype']} oracle"
        anchor: Trace = runner.ask("run", workload, guide)
    return Measured(anchor, measure_noise(anchor, [expected], guide.probes, case.dtype, source))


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
    flags: dict[str, Any] = {**names, **{name: ",".join(map(str, values)) for name, values in axes.items()}}
    changed = ("dtype", "device", "atol", "top_k", "seed")
    flags |= {name: getattr(case, name) for name in changed if getattr(case, name) != getattr(Case, name)}
    words = [word for name, value in flags.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    words += ["--trust-remote-code"] * case.trust_remote_code + ["--no-twin"] * (not case.twin)
    return shlex.join(["graphparity", "scorers", case.model, *words])
