"""The few steps of a workload on which modules are judged."""

import math
from dataclasses import dataclass, field, replace

from graphparity.base.workload import Batch, Workload
from graphparity.trace import Guide


@dataclass(frozen=True)
class _Budget:
    rows: int
    prompt_tokens: int  # of one batch, padding included
    steps: int


_SMALL_MODEL = 20_000_000  # weights; below this, tokens cost next to nothing
_SMALL, _LARGE = _Budget(rows=65, prompt_tokens=200, steps=3), _Budget(rows=4, prompt_tokens=48, steps=3)
_CHUNKS, _CHUNKED_ROWS = (11, 19), 4


@dataclass(frozen=True)
class Piece:
    """The new tokens of one row."""

    request: int
    slot: int
    start: int  # the first one's position
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class ModelCall:
    """One call of the model. Its batch and step identify it."""

    batch: int  # of the sample
    step: int  # 0 is the prefill
    pieces: tuple[Piece, ...] = field(compare=False)
    scored: bool = field(default=False, compare=False)


Sample = tuple[tuple[ModelCall, ...], ...]  # by batch


def sample_of(
    workload: Workload,
    guide: Guide,
    weight_count: int,
    reach: int = 0,
    own_cache: bool = False,
    chunks: bool = False,
) -> Sample:
    """The first steps of a batch of one, a padded batch, the widest, the furthest and a scored one.

    A long prompt is cut short, yet its decode steps keep their positions. If none comes as far as `reach`,
    the longest stands for one that does. Nothing can fill in a model's `own_cache`, so there
    they follow the cut. With `chunks`, one more batch is prefilled in two of them.
    """
    budget = _SMALL if weight_count < _SMALL_MODEL else _LARGE
    generating = [_lengths(*each) for each in workload.numbered() if not each[1].scored]
    scored = [_lengths(*each) for each in workload.numbered() if each[1].scored]
    padded = [rows for rows in generating if len(set(rows.values())) > 1]
    furthest = sorted(generating, key=lambda rows: max(rows.values()))[-1:]
    far = reach - budget.steps
    moved = [dict.fromkeys(_fewer(rows, 1), far) for rows in furthest if 2 * max(rows.values()) < far]
    chosen = [
        *[rows for rows in generating if len(rows) == 1][:1],
        *padded[:1],
        *sorted(generating, key=len)[-1:] * (budget is _SMALL or not padded),
        *(_fewer(rows, 1) if max(rows.values()) > budget.prompt_tokens else rows for rows in furthest),
        *moved,
        *scored[-1:],
    ]
    distinct = {tuple(rows.items()): _fewer(rows, budget.rows) for rows in chosen}
    whole = (_calls(number, rows, workload, guide, budget) for number, rows in enumerate(distinct.values()))
    sample = tuple(map(_without_gaps, whole) if own_cache else whole)
    return (*sample, *_in_two_chunks(len(sample), workload, budget)) if chunks else sample


def _in_two_chunks(batch: int, workload: Workload, budget: _Budget) -> Sample:
    """Rows of one length, since a recurrent layer takes no padding. Neither chunk ends on a scan's edge."""
    first, second = (length * budget.prompt_tokens // _SMALL.prompt_tokens + 2 for length in _CHUNKS)
    prompts = {
        r.prompt[: first + second]: n
        for n, r in enumerate(workload.requests)
        if r.prompt[first + second - 1 :]
    }
    rows = list(enumerate(prompts.items()))[:_CHUNKED_ROWS]
    calls = (
        ModelCall(batch, step, tuple(Piece(n, slot, start, prompt[start:end]) for slot, (prompt, n) in rows))
        for step, (start, end) in enumerate(((0, first), (first, first + second)))
    )
    return (tuple(calls),) if rows else ()


def _without_gaps(calls: tuple[ModelCall, ...]) -> tuple[ModelCall, ...]:
    def following(piece: Piece, step: int) -> Piece:
        return replace(piece, start=len(calls[0].pieces[piece.slot].tokens) + step - 1) if step else piece

    return tuple(replace(call, pieces=tuple(following(p, call.step) for p in call.pieces)) for call in calls)


def _lengths(numbers: range, batch: Batch) -> dict[int, int]:
    """The prompt length of each row, by request."""
    return {numbers[place]: len(request.prompt) for place, request in batch.rows.items()}


def _fewer(rows: dict[int, int], count: int) -> dict[int, int]:
    """At most `count` rows. The longest and the shortest stay, so that a padded batch stays padded."""
    ends = [max(rows, key=rows.__getitem__), min(rows, key=rows.__getitem__)]
    return {request: rows[request] for request in sorted(list(dict.fromkeys([*ends, *rows]))[:count])}


def _calls(
    batch: int, rows: dict[int, int], workload: Workload, guide: Guide, budget: _Budget
) -> tuple[ModelCall, ...]:
    share = min(1.0, budget.prompt_tokens / (len(rows) * max(rows.values())))
    prompts = tuple(
        Piece(request, slot, 0, workload.requests[request].prompt[: math.ceil(share * length)])
        for slot, (request, length) in enumerate(rows.items())
    )
    calls = [ModelCall(batch, 0, prompts, workload.scored[prompts[0].request])]
    for step in range(1, budget.steps):
        fed = tuple(
            Piece(request, slot, length + step - 1, (guide.tokens_of(request)[step - 1],))
            for slot, (request, length) in enumerate(rows.items())
            if step < guide.length(request)
        )
        calls += [ModelCall(batch, step, fed)] * bool(fed)
    return tuple(calls)
