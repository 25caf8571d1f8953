"""Try many inputs drawn from strategies, and shrink a failing one to the smallest."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any

from graphparity.base.check import Check, Verdict
from graphparity.base.errors import UsageError
from graphparity.base.text import plural
from graphparity.ops.case import OpOptions
from graphparity.ops.compare import total
from graphparity.ops.substance import NothingCompared
from graphparity.workers.serve import heartbeat
from graphparity_modes.machine import private
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.trial import Trial
from graphparity_modes.ops.verdict import judge

_KEPT_NOTES = 4


def holds_strategies(value: Any) -> bool:
    return any(map(_is_strategy, private.flatten(value)[0]))


def _is_strategy(value: Any) -> bool:
    strategies = sys.modules.get("hypothesis.strategies")  # whoever made one has imported it
    return strategies is not None and isinstance(value, strategies.SearchStrategy)


def search(
    inputs: Any, kwargs: dict[str, Any], options: OpOptions, run: Callable[[Any, dict[str, Any]], Trial]
) -> tuple[Check, Arguments]:
    from hypothesis import Phase, errors, find, settings, strategies

    items, structure = private.flatten((inputs, kwargs))
    drawn = strategies.tuples(*(item if _is_strategy(item) else strategies.just(item) for item in items))
    passed: list[Check] = []
    last: dict[str, tuple[Check, Arguments]] = {}  # by how it ended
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
        check = judge(trial)
        is_refused = isinstance(trial.failure, NothingCompared) and not check.findings
        last["refused" if is_refused else check.verdict] = check, trial.arguments
        if check.ok:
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
            return replace(check, notes=(f"{words}: {arguments}", *check.notes)), arguments
    if not passed:
        return last["refused"]
    return _pooled(passed, last.get("refused")), last[Verdict.PASS][1]


def _pooled(passed: list[Check], refused: tuple[Check, Arguments] | None) -> Check:
    tally = total([check.tally for check in passed])
    notes = [f"{plural(len(passed), 'generated input')} passed"]
    if refused:
        notes.append(f"on some others, such as {refused[1]}, {refused[0].reasons[0]}")
    for note, count in Counter(note for check in passed for note in check.notes).most_common(_KEPT_NOTES):
        notes.append(note if count == len(passed) else f"for {count} of them, {note}")
    return replace(
        max(passed, key=lambda one: (len(one.evidence), one.tally.elements)),
        dtype=",".join(sorted({one.dtype for one in passed})),
        tally=tally,
        notes=tuple(notes),
    )
