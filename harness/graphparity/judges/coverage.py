"""Which triggers the compared steps reached, and which kinds of fault the check cannot see."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from graphparity.base import registry
from graphparity.base.judgement import Code, Doubt, Judgement
from graphparity.base.precisions import FULL_PRECISION
from graphparity.base.serving import IDLE, MIXED, PAGED, WINDOW_EDGES, Event
from graphparity.base.workload import Batch, Workload
from graphparity.case import Case
from graphparity.engine import engine_of
from graphparity.judges.comparison import compared_top_k
from graphparity.judges.inputs import judge_inputs
from graphparity.judges.run import Run, Side
from graphparity.mode import Stage, Traits
from graphparity.runner import UNKNOWN_VOCABULARY, Facts
from graphparity.stats.noise import Measured
from graphparity.trace import Path
from graphparity.workloads.shapes import LONG_DECODE, TILES, WHOLE_BLOCKS, WIDE_BATCHES, scores_in_step_parts

_BOUNDARIES = (16, 32, 64, 128, 256, 512, 1024)
_SHARED_PREFIX = 8


@dataclass(frozen=True)
class _Ran:
    """One batch as it was compared."""

    prompts: list[tuple[int, ...]]
    steps: list[int]
    reloaded: bool
    scored: bool

    @property
    def decode_sizes(self) -> list[int]:
        """How many rows were running, at each decode step where that changed."""
        return [sum(steps >= end for steps in self.steps) for end in sorted(set(self.steps) - {0, 1})]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.prompts), max(map(len, self.prompts))


def measure_coverage(
    workload: Workload,
    compared: Sequence[int],
    traits: Traits,
    facts: Facts,
    ran: Facts,
    paths: Sequence[Path] = (),
) -> Judgement:
    """The triggers, weightiest first. `compared` is steps by request; `ran`, the candidate's facts.

    A scheduler forms its own batches, so there only the `paths` of the compared steps say what they were.
    """
    batches = [
        _Ran(
            [request.prompt for request in batch.rows.values()],
            [compared[numbers[place]] for place in batch.rows],
            batch.reload_weights,
            batch.scored,
        )
        for numbers, batch in _as_run(workload, ran, compared, paths).numbered()
    ]
    plain = [batch for batch in batches if not batch.scored] or batches
    scores = ("the scores of prompt positions", any(batch.scored for batch in batches))
    if traits.serving or ran.forms_batches:
        calls = {path.tick or 0: path for path in paths if path.decode_only}
        sizes = [calls[tick].rows or 0 for tick in sorted(calls)]
    else:
        sizes = [size for batch in plain for size in batch.decode_sizes]
    if traits.serving:
        goals = [
            *_events(paths, traits, ran, workload),
            *_buckets(sizes, traits),
            *_widths(sizes),
            *_ids(plain, facts),
        ]
        goals += [scores, *_landmarks(plain, facts, ran, together=False), *_decodes(plain, facts)]
    else:
        goals = [*_buckets(sizes, traits), *_padding(plain), *_widths(sizes), *_ids(plain, facts), scores]
        goals += [*_landmarks(plain, facts, ran), *_transitions(plain), *_prefills(plain, traits, facts)]
        goals += _decodes(plain, facts)
    goals.append(("the same weights loaded again", any(batch.reloaded for batch in batches[1:])))
    if workload.updates_weights:
        updated = (compared[n] for numbers, batch in workload.numbered() if batch.updated for n in numbers)
        goals.append(("other weights loaded in place", any(updated)))
    return Judgement(
        reached=tuple(name for name, reached in goals if reached),
        missed=tuple(name for name, reached in goals if not reached),
    )


def _as_run(workload: Workload, facts: Facts, compared: Sequence[int], paths: Sequence[Path]) -> Workload:
    """The workload as it really ran: an engine may split a batch, or never form it."""
    batches, remaining = [], iter(paths)
    for numbers, batch in workload.numbered():
        size = facts.largest_batch or len(numbers)
        own = list(islice(remaining, sum(compared[number] for number in numbers)))
        if (facts.forms_batches or not facts.ragged) and not batch.scored:
            size = len(numbers) if any(path.rows == len(numbers) for path in own) else 1
        reloaded = batch.reload_weights and facts.reloads_weights
        scored = batch.scored and facts.scores_prompts
        batches += [
            Batch(batch.requests[at : at + size], reloaded, scored) for at in range(0, len(numbers), size)
        ]
    return Workload(tuple(batches))


def _events(
    paths: Sequence[Path], traits: Traits, facts: Facts, workload: Workload
) -> Iterator[tuple[str, bool]]:
    seen = {event for path in paths for event in path.events}
    idle = {Event.LAST_CHUNK_OF_DRAFT} if not traits.draft_length else set()
    idle |= set() if workload.images else {Event.INSIDE_IMAGE}
    idle |= set() if workload.adapters else {Event.ADAPTER_LOADED}
    if not facts.windows:
        idle |= {Event.HIT_PAST_WINDOW, *WINDOW_EDGES.values()}
    for event in (event for event in Event if event not in idle):
        obstacles = {
            " (recurrent layers take rows of one length)": facts.recurrent and event in MIXED,
            " (the decoder is not ragged)": not facts.ragged and event in MIXED,
            " (the decoder keeps its own cache)": facts.own_cache and event in PAGED,
        }
        yield (
            event + "".join(why for why, holds in obstacles.items() if holds and event not in seen),
            event in seen,
        )


def _buckets(sizes: list[int], traits: Traits) -> Iterator[tuple[str, bool]]:
    """`sizes` are the rows of the decode steps, in order."""
    for below, bucket in pairwise((0, *traits.buckets)):
        yield f"bucket {bucket} full", bucket in sizes
        if bucket - below > 1:
            yield f"bucket {bucket} padded", any(below < size < bucket for size in sizes)
            after = sizes[sizes.index(bucket) :] if bucket in sizes else []
            yield f"bucket {bucket} full, then padded", any(below < size < bucket for size in after)
    if traits.buckets:
        yield "a batch above the largest bucket", any(size > traits.buckets[-1] for size in sizes)
    yield "decode with one row", 1 in sizes
    yield "decode with several rows", any(size > 1 for size in sizes)


def _padding(batches: list[_Ran]) -> Iterator[tuple[str, bool]]:
    lengths = [set(map(len, batch.prompts)) for batch in batches]
    yield "a prefill with no padding", any(len(each) == 1 and min(each) > 1 for each in lengths)
    yield "mixed lengths in one batch", any(len(each) > 1 for each in lengths)


def _widths(sizes: list[int]) -> Iterator[tuple[str, bool]]:
    for size in WIDE_BATCHES:
        yield f"a batch of {size} rows", max(sizes, default=0) >= size


def _ids(batches: list[_Ran], facts: Facts) -> Iterator[tuple[str, bool]]:
    ids = {token for batch in batches for prompt in batch.prompts for token in prompt}
    yield "the first token id", 0 in ids
    if facts.vocabulary != UNKNOWN_VOCABULARY:
        yield "the last token id", facts.vocabulary - 1 in ids


def _landmarks(
    batches: list[_Ran], facts: Facts, ran: Facts, together: bool = True
) -> Iterator[tuple[str, bool]]:
    """The positions that the config names. A stored reference knows only its windows."""
    for position in sorted({*facts.windows, *facts.landmarks, *ran.landmarks}):
        if position < facts.context:
            name = f"the window of {position}" if position in facts.windows else f"the config's {position}"
            beyond = [{len(prompt) > position for prompt in batch.prompts} for batch in batches]
            yield f"a prompt longer than {name}", any(True in each for each in beyond)
            yield f"decode across {name}", _crossed(batches, position)
            if together:
                yield f"rows on both sides of {name}", {True, False} in beyond


def _crossed(batches: list[_Ran], position: int) -> bool:
    rows = (row for batch in batches for row in zip(batch.prompts, batch.steps, strict=True))
    return any(len(prompt) <= position < len(prompt) + steps - 1 for prompt, steps in rows)


def _prefills(batches: list[_Ran], traits: Traits, facts: Facts) -> Iterator[tuple[str, bool]]:
    if facts.context > WHOLE_BLOCKS:
        yield "a prefill of whole blocks", any(batch.shape[1] % WHOLE_BLOCKS == 0 for batch in batches)
    for tile in (tile for tile in TILES if tile < facts.context - 1):
        widths = (batch.shape[1] for batch in batches)
        yield f"a prefill one token past a tile of {tile}", any(x > tile and x % tile == 1 for x in widths)
    for length in sorted({1, traits.draft_length + 1}):
        reused = any(batch.shape[1] == length for batch in batches[1:])
        yield f"a {length}-token prefill in a used slot", reused


def _decodes(batches: list[_Ran], facts: Facts) -> Iterator[tuple[str, bool]]:
    yield f"a decode of {LONG_DECODE} steps", any(max(batch.steps) >= LONG_DECODE for batch in batches)
    for boundary in _BOUNDARIES:
        if boundary < facts.context:
            yield f"decode across position {boundary}", _crossed(batches, boundary)


def _transitions(batches: list[_Ran]) -> Iterator[tuple[str, bool]]:
    sizes = [len(batch.prompts) for batch in batches]
    peak = sizes.index(max(sizes))
    yield "a small batch, the largest, then a smaller one", peak > 0 and min(sizes[peak:]) < sizes[peak]
    same_shape = (a.shape == b.shape and a.prompts != b.prompts for a, b in pairwise(batches))
    yield "the same shape with other content", any(same_shape)
    early = (any(a < b for a, b in pairwise(batch.steps)) for batch in batches)
    yield "a row that ends before a later one", any(early)
    seen: dict[tuple[int, ...], int] = {}
    again = (seen.setdefault(p, n) < n - 1 for n, batch in enumerate(batches) for p in batch.prompts)
    yield "a prompt repeated after others", any(again)
    openings = {prompt: prompt[:_SHARED_PREFIX] for batch in batches for prompt in batch.prompts}
    yield "a shared prefix", len(set(openings.values())) < len(openings)


def judge_coverage(run: Run) -> Judgement:
    reference, candidate, pairs = run.reference, run.candidate, run.pairs
    if reference is None or pairs is None:
        return Judgement()
    spots = (
        Doubt(Code.UNSEEN, each) if isinstance(each, str) else each for each in _blind_spots(run, reference)
    )
    said = Judgement(unseen=tuple(spots))
    if run.case is None or not candidate.facts.context:  # it ran elsewhere, and nothing shows how it batched
        return said
    compared = np.bincount(pairs.requests, minlength=len(reference.workload.requests)).tolist()
    paths = [candidate.trace.paths[row] for row in pairs.candidate_rows]
    traits = candidate.mode.traits
    return (
        said
        + judge_inputs(run)
        + measure_coverage(reference.workload, compared, traits, reference.facts, candidate.facts, paths)
    )


def _blind_spots(run: Run, reference: Side) -> Iterator[str | Doubt]:
    """The weightiest first, each with the flag that would try it."""
    case, trace, facts = run.case, run.candidate.trace, reference.facts
    listed, compared = reference.trace.top_ids.shape[1], compared_top_k(reference.trace, trace)
    if compared < listed and not trace.tokens_only:
        yield f"errors beyond the top {compared} tokens (have the candidate list {listed})"
    if case is None:
        yield "shapes that the traces lack (`graphparity record` builds a workload)"
        return
    if isinstance(run.tolerance, Measured) and (facts.variants or (facts.precision and case.quantization)):
        yield Doubt(Code.COARSE_ROUNDING, "small errors under its coarse rounding (check it unquantized too)")
    elif not (isinstance(run.tolerance, Measured) or case.exact):
        fix = "" if facts.unmeasurable else " (drop --atol)"
        yield f"errors under the fixed tolerance, or in tokens that neither side chose{fix}"
    yield from _of_run(case, run.candidate)


def _of_run(case: Case, candidate: Side) -> Iterator[str | Doubt]:
    mode, features = candidate.mode, candidate.trace.features
    if case.prompts is not None:
        yield f"shapes that these prompts lack (drop {'--prompts' if case.prompt_file else '--prompt-json'})"
    elif case.effort == "quick":
        yield "wide batches and far positions (--effort default)"
    elif mode.at(Stage.STEP) and not scores_in_step_parts(case):
        yield f"prompt scores under {mode.at(Stage.STEP)[0].name} (--effort thorough)"
    if candidate.dtype_under(case) == FULL_PRECISION:
        yield Doubt(Code.HALF_KERNELS, "kernels that only half precision uses (--dtype bfloat16)")
    if case.device == "cpu" and not engine_of(mode):
        yield f"faults in GPU kernels{' and CUDA graphs' * bool(mode.at(Stage.CAPTURE))} (--device cuda)"
    if (engine := engine_of(mode)) and engine.is_port:
        yield from ["chunks, arrivals and prefix hits (have the port return an engine)"] * (
            not mode.traits.serving
        )
    elif engine:
        chunked = any(
            "chunk" in name.lower() and used not in (False, IDLE) for name, used in features.items()
        )
        yield from ["chunked prefill (the engine's own option)"] * (not chunked)
    elif not (mode.at(Stage.SCHEDULE) or mode.traits.costly_shapes):
        yield f"chunks, prefix hits and preemption (add +{registry.SCHEDULER})"
    if not candidate.workload.updates_weights and (not engine or engine.updates_weights):
        yield "a copy of a weight that outlives an update (--update-weights)"
    if mode.at(Stage.CAPTURE):
        yield "a replay that overwrites logits which the caller has not yet read"
