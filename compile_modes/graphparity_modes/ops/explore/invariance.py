"""`invariant=True`: a row's result must have the same bits in any batch."""

from collections.abc import Iterator
from dataclasses import replace

from graphparity.base.judgement import Code, Judgement, doubting
from graphparity.errors import CouldNotRun, UsageError
from graphparity.ops.outcome import Outcome, at_element
from graphparity.stats.constants import MOST_ROWS_ALONE
from graphparity_modes.ops.explore.given import Given, can_be_derived_from
from graphparity_modes.ops.explore.reading import Uses
from graphparity_modes.ops.explore.shapes import row_orders, selected
from graphparity_modes.ops.guards import FIRST
from graphparity_modes.ops.trial import OpTrial


def judge_invariance(trial: OpTrial) -> Judgement:
    side, seed = trial.candidate, trial.case.options.seed
    given = Given(trial.arguments, Uses(), lambda arguments: True)
    if not can_be_derived_from(trial.arguments) or (rows := given.rows) < 2:
        raise UsageError("invariant=True needs dense tensors, and two rows or more in the first of them")
    whole = trial.outcome
    if any(rows in value.shape[1:] for value in whole.values.values()):
        raise UsageError(
            f"invariant=True cannot tell the {rows} rows from another dimension; use another count"
        )
    results = [
        name
        for name, x in whole.values.items()
        if x.shape[:1] == (rows,) and (not x.is_input or name in trial.written)
    ]
    if not results:
        return _doubt(f"no result has one entry for each of the {rows} rows")
    compared, refusal = 0, ""
    for words, order in _batches(rows):
        try:
            outcome = side.run(selected(given, rows, order, only_rows=True), FIRST, seed).outcome
        except CouldNotRun as failure:
            outcome = Outcome(error=failure.reason)
        if outcome.error:
            refusal = f"with {words}, the candidate raised {outcome.error}"
            continue
        compared += len(order) != rows
        for name in results:
            ours, theirs = whole.values[name], outcome.values[name]
            assert ours.data is not None
            ours = replace(ours, data=(expected := ours.data[order]), shape=expected.shape[: len(ours.shape)])
            if theirs.data is None or theirs.shape != ours.shape:
                return _doubt(f"with {words}, {name} has the shape {list(theirs.shape)}")
            if (wrong := ours.differs_from(theirs)).any():
                sides = {"the whole batch": expected, "this one": theirs.data}
                what = f"change with {words}"
                return Judgement(
                    (at_element("batch mates", name, int(wrong.sum()), what, int(wrong.argmax()), sides),)
                )
    return Judgement(evidence={"invariance": {"batches": compared}}) if compared else _doubt(refusal)


def _batches(rows: int) -> Iterator[tuple[str, list[int]]]:
    yield from row_orders(rows).items()
    # A spread of odd steps meets every kind of row in a batch that repeats with an even period.
    for row in list(range(0, rows, rows // MOST_ROWS_ALONE | 1))[: 2 * MOST_ROWS_ALONE]:
        yield f"row {row} alone", [row]
    yield "the first half of the rows", list(range(rows // 2))
    yield "each row twice", [*range(rows)] * 2


def _doubt(why: str) -> Judgement:
    return Judgement(doubts=doubting(Code.TOO_LITTLE, f"invariance could not be checked: {why}"))
