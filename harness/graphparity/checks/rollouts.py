"""Scores a file of rollouts. The model reads it twice in its own precision, and then once as the oracle."""

import os
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Protocol, Self

import numpy as np

from graphparity.base import __version__, registry
from graphparity.base.judgement import Judgement
from graphparity.base.sampling import Sampling
from graphparity.base.words import News, Progress, silent, within
from graphparity.case import Case
from graphparity.errors import CouldNotRun, UsageError
from graphparity.flow.preflight import require_runnable
from graphparity.judges.rollouts import Ledger
from graphparity.mode import Mode
from graphparity.results.check import OpenCheck
from graphparity.results.rerun import changed_flags
from graphparity.results.result import Result
from graphparity.runner import Facts, RunSpec
from graphparity.stats.reading import Reading
from graphparity.trace import Floats
from graphparity.workers.worker import worker_for
from graphparity.workloads.rollouts import Rollout, RolloutFields, read_rollouts

_CHUNK = 4096  # tokens in one call of the worker
_FITTED_CHUNKS = 4  # each likely error costs another pass over these
SCORE_OPTIONS = ("dtype", "device", "quantization", "sampling", "trust_remote_code", "timeout", "env")


class RolloutOracle(Protocol):
    """The oracle, in its worker. Each array ends in [the chunk's tokens from each rollout's `first`, 2]."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

    def describe(self) -> Facts: ...

    def load_previous(self, model: str) -> None:
        """From now on, `true` also scores with these weights."""

    def readings(self, chunk: Sequence[Rollout], declared: Sampling | None) -> dict[str, Reading]: ...

    def rounded(self, chunk: Sequence[Rollout], settings: Sequence[Sampling]) -> Floats:
        """[settings, runs, ...] in the model's own precision. Ask for all of these first."""

    def true(self, chunk: Sequence[Rollout], settings: Sequence[Sampling], fits: bool) -> dict[str, Floats]:
        """[settings, ...] under the name "", and with `fits` under that of each likely error too."""


_scorer: Callable[[RunSpec], RolloutOracle] = registry.ROLLOUT_SCORER


def score(
    model: str | os.PathLike[str],
    rollouts: str | os.PathLike[str],
    *,
    previous: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Result:
    """Judge the log-probabilities in a JSON Lines file against the oracle: one check for each side.

    `previous` is the model before its last update: each side is then tested for those weights too.
    `options` are `dtype` (by default bfloat16), `device`, `quantization`, `sampling`, `trust_remote_code`,
    `timeout` and `env`; and `tokens_field`, `prompt_field`, `sampler_field`, `trainer_field`, `mask_field`.
    """
    fields = RolloutFields(**{role: options.pop(f"{role}_field", None) for role in vars(RolloutFields())})
    if strays := sorted(options.keys() - set(SCORE_OPTIONS)):
        raise UsageError(f"score has no option {strays[0]!r}; choose from {', '.join(SCORE_OPTIONS)}")
    case = Case.build(model=model, modes=[], **options | {"dtype": options.get("dtype") or "bfloat16"})
    if case.sampling and case.sampling.each != (case.sampling.each[0].cut,):
        raise UsageError(
            "score takes one --sampling, with a temperature above 0 and cuts alone; remove the rest"
        )
    source = _Source(Path(rollouts), fields, os.fspath(previous) if previous else None)
    started = time.monotonic()
    survey, blank = source.survey(), OpenCheck(case.model, "", case.dtype, rerun=_rerun(case, source))
    try:
        if not survey.tokens:
            raise CouldNotRun(f"{source.path} has no token with a log-probability, so nothing was compared")
        require_runnable(replace(case, sampling=None), Mode())
        judged = _run(case, source, survey, progress)
    except CouldNotRun as failure:
        judged = {"rollouts": Judgement.not_run(failure)}
    timed = blank + Judgement(seconds=(time.monotonic() - started) / len(judged))
    return Result(tuple((replace(timed, mode=side) + each).close() for side, each in judged.items()))


@dataclass(frozen=True)
class _Survey:
    tokens: int
    longest: tuple[int, int]  # a length, and its line
    largest_id: tuple[int, int]


@dataclass(frozen=True)
class _Source:
    path: Path
    fields: RolloutFields
    previous: str | None  # the model that its sampler may have kept

    def survey(self) -> _Survey:
        """Read it all once, so that a bad last line is refused before any model loads."""
        tokens, longest, largest = 0, (0, 0), (0, 0)
        for each in read_rollouts(self.path, self.fields):
            tokens += len(each.tokens)
            longest = max(longest, (len(each.tokens), each.line))
            largest = max(largest, (int(each.tokens.max()), each.line))
        return _Survey(tokens, longest, largest)

    def chunks(self, total: int, progress: Progress) -> Iterator[list[Rollout]]:
        chunk, done, size = [], 0, 0
        for rollout in read_rollouts(self.path, self.fields):
            chunk.append(rollout)
            if (size := size + len(rollout.tokens)) >= _CHUNK or done + size >= total:
                progress(News("token", f"{min(done + size, total)} of {total}", done / total))
                yield chunk
                chunk, done, size = [], done + size, 0
                if done >= total:  # a run that is still going may have added lines
                    return
        raise CouldNotRun(f"{self.path} changed while it was read; score a copy")


def _run(case: Case, source: _Source, survey: _Survey, progress: Progress) -> dict[str, Judgement]:
    def chunks(doing: str) -> Iterator[list[Rollout]]:
        return source.chunks(survey.tokens, within(doing, progress))

    with worker_for(case, "the oracle") as worker, tempfile.TemporaryFile() as spool:
        progress(News(f"loading {case.model}", side="the oracle"))
        scorer = worker.open(_scorer, RunSpec(case, Mode(), role="oracle"))
        facts = scorer.describe()
        _require_fit(case, source.path, survey, facts)
        declared = case.sampling.each[0] if case.sampling else None
        readings = scorer.readings(next(chunks("reading")), declared)
        ledger = Ledger(readings, declared, facts.precision or case.dtype)
        if source.previous:
            progress(News(f"loading {source.previous}", side="the oracle"))
            scorer.load_previous(source.previous)
        for chunk in chunks("measuring rounding"):
            _keep(spool, scorer.rounded(chunk, ledger.settings))
        spool.seek(0)
        for index, chunk in enumerate(chunks("the oracle")):
            ledger.add(chunk, np.load(spool), scorer.true(chunk, ledger.settings, index < _FITTED_CHUNKS))
    provenance = {"graphparity": __version__, **facts.provenance, "rollouts": str(source.path)}
    return {side: each + Judgement(provenance=provenance) for side, each in ledger.judgements().items()}


def _keep(spool: IO[bytes], values: Floats) -> None:
    try:
        np.save(spool, values)
    except OSError as error:
        raise CouldNotRun(f"no temporary file could hold the scores: {error}") from None


def _require_fit(case: Case, path: Path, survey: _Survey, facts: Facts) -> None:
    for (size, line), limit, what in (
        (survey.largest_id, facts.vocabulary - 1, "the token id"),
        (survey.longest, facts.context + 1, "a length of"),
    ):
        if size > limit:
            raise UsageError(
                f"{path}, line {line} has {what} {size}, and {case.model} takes at most {limit}; "
                "name the model that made the rollouts"
            )


def _rerun(case: Case, source: _Source) -> str:
    named = [f"--{role}-field={name}" for role, name in vars(source.fields).items() if name]
    named += [f"--previous={source.previous}"] * bool(source.previous)
    flags = changed_flags(case, ("device", "quantization", "sampling"))
    return shlex.join(
        ["graphparity", "score", case.model, str(source.path), "--dtype", case.dtype, *flags, *named]
    )
