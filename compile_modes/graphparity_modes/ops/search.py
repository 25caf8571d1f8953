"""Try many inputs drawn from strategies, and shrink a failing one to the smallest."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any

from graphparity.base.judgement import Judgement, Tally
from graphparity.base.words import plural
from graphparity.errors import UsageError
from graphparity.ops.api import OpOptions
from graphparity.ops.outcome import NothingCompared
from graphparity.results.check import OpenCheck, Verdict
from graphparity.workers.serve import heartbeat
from graphparity_modes.machine import private
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.judgement import judge_trial
from graphparity_modes.ops.trial import OpTrial

_KEPT_NOTES = 4


def holds_strategies(value: Any) -> bool:
    return any(map(_is_strategy, private.flatten(value)[0]))


def _is_strategy(value: Any) -> bool:
    strategies = sys.modules.get("hypothesis.strategies")  # whoever made one has imported it
    return strategies is not None and isinstance(value, strategies.SearchStrategy)


def search(
    inputs: Any, kwargs: dict[str, Any], options: OpOptions, run: Callable[[Any, dict[str, Any]], OpTrial]
) -> tuple[OpenCheck, Arguments]:
    from hypothesis import Phase, errors, find, settings, strategies

    items, structure = private.flatten((inputs, kwargs))
    drawn = strategies.tuples(*(item if _is_strategy(item) else strategies.just(item) for item in items))
    passed: list[OpenCheck] = []
    last: dict[str, tuple[OpenCheck, Arguments]] = {}  # by how it ended
    refusals: list[UsageError] = []

    def fails(example: tuple[Any, ...]) -> bool:
        heartbeat()
        if refusals:
            return False
        try:
            trial = run(*private.unflatten(example, structure))
        except UsageError as refusal:  # Hypothesis would shrink it, and add its own report
            refusals.append(refusal)
            return False
        check = judge_trial(trial)
        is_refused = isinstance(trial.failure, NothingCompared) and not check.findings
        verdict = check.close().verdict
        last["refused" if is_refused else verdict] = check, trial.arguments
        if verdict is Verdict.PASS:
            passed.append(check)
        return bool(check.findings)

    chosen = settings(
        max_examples=options.examples,
        deadline=None,
        database=None,
        derandomize=False,
        phases=(Phase.generate, Phase.shrink),
    )
    # A fault that comes and goes is "flaky" to Hypothesis, and still a fault.
    with suppress(errors.NoSuchExample, errors.Flaky, errors.Unsatisfiable):
        find(drawn, fails, settings=chosen, random=Random(options.seed))
    if refusals:
        raise refusals[0]
    if not last:
        raise UsageError("the strategies gave no input at all; loosen their filters")
    for ending, words in ((Verdict.MISMATCH, "smallest failing input"), (Verdict.UNVERIFIED, "input")):
        if ending in last:
            check, arguments = last[ending]
            return check.headed_by(Judgement(notes=(f"{words}: {arguments}",))), arguments
    if not passed:
        return last["refused"]
    return _pooled(passed, last.get("refused")), last[Verdict.PASS][1]


def _pooled(passed: list[OpenCheck], refused: tuple[OpenCheck, Arguments] | None) -> OpenCheck:
    said = [check.judgement for check in passed]
    tally = sum((each.tally or Tally() for each in said), Tally())
    notes = [f"{plural(len(passed), 'generated input')} passed"]
    if refused:
        notes.append(f"on some others, such as {refused[1]}, {refused[0].judgement.doubts[0].text}")
    for note, count in Counter(note for each in said for note in each.notes).most_common(_KEPT_NOTES):
        notes.append(note if count == len(passed) else f"for {count} of them, {note}")
    fullest = max(
        passed, key=lambda one: (len(one.judgement.evidence), (one.judgement.tally or Tally()).elements)
    )
    pooled = replace(fullest.judgement, tally=tally, notes=tuple(notes))
    return replace(fullest, dtype=",".join(sorted({one.dtype for one in passed})), judgement=pooled)
