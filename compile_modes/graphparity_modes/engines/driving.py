"""Takes any serving engine through a workload, batch by batch."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from graphparity.base.inputs import PLAIN, Inputs
from graphparity.base.judgement import Finding
from graphparity.base.sampling import CUTS, Sampling
from graphparity.base.serving import CHUNKED_PREFILL, IDLE, PREFIX_CACHE, Event
from graphparity.base.workload import Batch, Request, Workload
from graphparity.completions import Completion, best_of, trace_of
from graphparity.errors import CouldNotRun, UsageError
from graphparity.runner import RunSpec
from graphparity.trace import Features, Guide, Path, Trace
from graphparity.workers.serve import heartbeat, progress

# Harmless changes to a reference, to measure its noise by. The first needs an engine that can be forced.
ALONE = "one request at a time"
PREFILLED = "each step as a prefill"

_TRITON = "TRITON_F32_DEFAULT"  # on NVIDIA, `tl.dot` otherwise rounds float32 to TF32


@dataclass(frozen=True)
class Ask:
    prompt: tuple[int, ...]
    steps: int
    forced: tuple[int, ...] = ()  # a token for each step, which the engine feeds if it can
    arrives: int = 0  # after about this many steps of its batch
    cold: bool = False  # no cached prefix may serve it
    scored: int = 0  # its answer begins with the scores of this many prompt positions before the last
    sampling: Sampling | None = None
    inputs: Inputs = PLAIN


@dataclass
class Account:
    """What an engine says of the run that it has finished."""

    forced: bool = False
    speculates: bool = False
    features: Features = field(default_factory=dict)
    counts: dict[str, Any] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # faults that need no comparison of tokens
    # Its scheduler's settings, where it shows them:
    caches_prefixes: bool | None = None
    budget: int | None = None  # 0 if it cuts no prompt

    def speculation(self, configured: bool, drafted: int, accepted: int | None) -> None:
        self.speculates = configured or drafted > 0
        self.features["speculation"] = drafted > 0
        if self.speculates:
            self.counts |= {"drafted": drafted} | ({} if accepted is None else {"accepted": accepted})
        if configured and not drafted:
            self.doubts.append(
                "speculation is on, but nothing was drafted; use more steps, or repetitive prompts"
            )


def sampling_options(ask: Ask, no_top_k: int = -1) -> dict[str, Any]:
    """Under the names that most engines give them. Empty for a request with no settings."""
    if not (sampling := ask.sampling):
        return {}
    return (
        {name: getattr(sampling, name) for name in CUTS}
        | {"top_k": sampling.top_k or no_top_k}
        | sampling.extras
    )


class Driven(Protocol):
    def complete(self, asks: Sequence[Ask], top_k: int) -> list[Completion]:
        """Run these together, past any end of text."""

    def account(self) -> Account: ...

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]: ...


def drive(
    engine: Driven,
    spec: RunSpec,
    workload: Workload,
    guide: Guide | None,
    top_k: int,
    scores: bool = False,
    load_weights: Callable[[bool], None] | None = None,
) -> Trace:
    """`scores` says that the engine gives the log-probabilities of a prompt's positions."""
    completions: list[Completion] = []
    updated = False
    answers = None if guide else lambda number: completions[number].tokens
    for index, (numbers, batch) in enumerate(workload.numbered(answers)):
        progress(*workload.progress_at(index))
        if batch.updated != updated:
            assert load_weights, "a case refuses --update-weights for an engine that has no call for it"
            load_weights(updated := batch.updated)
        asks = [_ask(request, guide, number) for number, request in zip(numbers, batch.requests, strict=True)]
        # With a second entry, a token that is truly certain can be told from a placeholder.
        listed = max(top_k, 2)
        scored = _score(engine, batch, listed) if batch.scored and scores else None
        completions += scored or _run_batch(engine, asks, listed, spec.variant)
    account = engine.account()
    forced = guide is not None and (account.forced or spec.variant == PREFILLED)
    if not forced:
        completions = list(map(_until_stop, completions, workload.requests))
    trace = trace_of(completions, top_k, account.speculates, Path(ran=(str(spec.mode),)))
    free = guide is not None and not forced and any(request.steps > 1 for request in workload.requests)
    notes = ["it ran free, so each request was compared up to its first other token"] * free
    return replace(
        trace,
        forced=forced,
        features=account.features | _scheduling(account, workload, completions),
        counts={spec.mode.engine: account.counts},
        doubts=tuple(account.doubts),
        findings=tuple(account.findings),
        notes=(*notes, *trace.notes, *account.notes),
        texts=_texts(engine, trace),
    )


def _ask(request: Request, guide: Guide | None, number: int) -> Ask:
    if guide is None:
        return Ask(
            request.prompt,
            request.steps,
            arrives=request.arrives,
            sampling=request.sampling,
            inputs=request.inputs,
        )
    forced = tuple(guide.tokens_of(number))[: request.steps]
    return Ask(request.prompt, len(forced), forced, request.arrives, inputs=request.inputs)


def _run_batch(engine: Driven, asks: list[Ask], top_k: int, variant: str | None) -> list[Completion]:
    if variant == ALONE:
        return [engine.complete([ask], top_k)[0] for ask in asks]
    if variant != PREFILLED:
        return engine.complete(asks, top_k)
    pieces: list[list[Completion]] = [[] for _ in asks]
    for step in range(max(ask.steps for ask in asks)):
        rows = [row for row, ask in enumerate(asks) if step < ask.steps]
        longer = [
            Ask(asks[row].prompt + asks[row].forced[:step], 1, cold=True, inputs=asks[row].inputs)
            for row in rows
        ]
        for row, piece in zip(rows, engine.complete(longer, top_k), strict=True):
            pieces[row].append(piece)
        heartbeat()
    return [
        Completion([t for piece in row for t in piece.tokens], [top for piece in row for top in piece.tops])
        for row in pieces
    ]


def _score(engine: Driven, batch: Batch, top_k: int) -> list[Completion] | None:
    """Read all positions of a prompt from one prefill. None if the engine passes over that request."""
    lengths = [len(request.prompt) for request in batch.requests]
    pairs = list(zip(batch.carriers, lengths, strict=True))
    earlier = {place: lengths[place] - min(n for each, n in pairs if each == place) for place in batch.rows}
    asks = [Ask(request.prompt, 1, cold=True, scored=earlier[place]) for place, request in batch.rows.items()]
    answers = dict(zip(batch.rows, engine.complete(asks, top_k), strict=True))
    for place, answer in answers.items():
        if earlier[place] and len(answer.tops) == 1:
            return None
        if len(answer.tops) != earlier[place] + 1:
            raise CouldNotRun(f"it scored {len(answer.tops)} of {earlier[place] + 1} positions of a prompt")
    tops = (answers[place].tops[length - lengths[place] - 1] for place, length in pairs)
    return [Completion([best_of(top)], [top]) for top in tops]


def _scheduling(account: Account, workload: Workload, completions: Sequence[Completion]) -> Features:
    """Only a prompt over the budget counts as chunked: whether a shorter one is cut hangs on timing."""

    def seen(event: Event, among: Iterable[Completion]) -> bool:
        return any(event in path.events for each in among for path in each.paths)

    features, pairs = Features(), zip(completions, workload.requests, strict=True)
    # A conversation may keep its cache where no other request shares one.
    sharing = [each for each, request in pairs if account.caches_prefixes or not request.inputs.conversation]
    if (hit := seen(Event.HIT, sharing)) or account.caches_prefixes is not None:
        features[PREFIX_CACHE] = hit or (IDLE if account.caches_prefixes else False)
    if budget := account.budget:
        long = (
            each
            for each, request in zip(completions, workload.requests, strict=True)
            if len(request.prompt) > budget
        )
        features[CHUNKED_PREFILL] = f"by {budget}" if seen(Event.LATER_CHUNK, long) else IDLE
    elif budget == 0:
        features[CHUNKED_PREFILL] = False
    return features


def _until_stop(completion: Completion, request: Request) -> Completion:
    stops = (step for step, token in enumerate(completion.tokens) if token in request.stop_ids)
    return completion.cut(next(stops, request.steps) + 1)


def _texts(engine: Driven, trace: Trace) -> dict[int, str]:
    """Each emitted token's text. It only makes messages readable, so a failure to decode is ignored."""
    tokens = sorted({token for token in trace.tokens.tolist() if token >= 0})
    with contextlib.suppress(CouldNotRun, UsageError):
        return dict(zip(tokens, engine.decode([[token] for token in tokens]), strict=True))
    return {}


def exact_float32() -> dict[str, str]:
    """Set it for this worker and its children, unless the user has. Returns it for the provenance."""
    return {"triton_float32": os.environ.setdefault(_TRITON, "ieee")}
