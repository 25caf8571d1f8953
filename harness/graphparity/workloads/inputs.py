"""Gives a workload's requests adapters and images, so that their bookkeeping is tested."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from graphparity.base.inputs import Image, ImageForm, Inputs
from graphparity.base.serving import Serving
from graphparity.base.workload import Batch, Request, Workload
from graphparity.case import Case
from graphparity.errors import CouldNotRun, UsageError
from graphparity.mode import Traits
from graphparity.runner import Facts

ADAPTERS_AT_ONCE = 2  # in one batch, so a side needs no more slots, and further adapters evict others
_STEPS = 4


def with_adapters(workload: Workload, names: Sequence[str], case: Case) -> Workload:
    """Each batch has its own two adapters, beside rows with none. Then one prompt comes under each."""

    def named(request: Request, name: str | None) -> Request:
        return replace(request, inputs=replace(request.inputs, adapter=name))

    def mixed(index: int, batch: Batch) -> Batch:
        first, second = (names[(index + at) % len(names)] for at in range(ADAPTERS_AT_ONCE))
        rows = (named(each, (first, None, second)[row % 3]) for row, each in enumerate(batch.requests))
        return replace(batch, requests=tuple(rows))

    def is_open(batch: Batch) -> bool:
        """The others depend on sharing a prefix or a cache."""
        shares = batch.scored or any(r.inputs.conversation or r.inputs.images for r in batch.requests)
        openings = {request.prompt[: Serving.block] for request in batch.requests}
        return not shares and (bool(case.prompts) or len(openings) == len(batch.requests) > 1)

    batches = [mixed(index, each) if is_open(each) else each for index, each in enumerate(workload.batches)]
    plain = [request for request in workload.requests if request.inputs == Inputs()]
    # The shortest with two whole blocks, which a prefix cache would share.
    base = min(plain, key=lambda request: abs(len(request.prompt) - 2.5 * Serving.block))
    base = Request(base.prompt, min(max(base.steps, 1), _STEPS))
    turns: list[list[str | None]] = [[names[0]], [names[-1], None]]
    turns += [[name] for name in names[1:-1]]
    turns.append(list(dict.fromkeys([names[-1], names[0]])))
    batches += [Batch(tuple(named(base, name) for name in turn[: case.batch_size])) for turn in turns]
    return Workload(tuple(batches))


def with_images(
    workload: Workload, case: Case, traits: Traits, facts: Facts, words: Callable[[int], list[int]]
) -> Workload:
    """Images beside text, two in a request, one prompt with other images, and one across a chunk's end."""
    if not (forms := facts.image_forms):
        if facts.has_vision:
            raise CouldNotRun(f"no images can be made for the architecture of {case.model}; drop --images")
        raise UsageError(f"{case.model} takes no images; drop --images")
    steps, usual, other = min(case.steps or _STEPS, _STEPS), forms[0], forms[-1]

    def request(*pieces: list[int] | tuple[ImageForm, int]) -> Request:
        prompt: list[int] = []
        images = []
        for piece in pieces:
            if isinstance(piece, list):
                prompt += piece
                continue
            form, start = piece[0], len(prompt) + len(piece[0].before)
            images.append(Image(case.seed * 3 + piece[1], form.height, form.width, start, len(form.ids)))
            prompt += [*form.before, *form.ids, *form.after]
        return Request(tuple(prompt), steps, inputs=Inputs(images=tuple(images)))

    before, after, budget = words(5), words(Serving.block + 1), (traits.serving or Serving()).budget
    rows = [
        [request(before, (usual, 0), after), request(words(14))],
        [request(before, (usual, 1), after), request(words(2), (other, 2), words(3), (usual, 0), words(4))],
    ]
    if traits.serving:
        rows.append([request(words(max(1, budget - len(other.ids) // 2)), (other, 2), words(3))])
    fitting = ([each for each in own if each.positions < facts.context] for own in rows)
    batches = [Batch(tuple(own[: case.batch_size])) for own in fitting if own]
    return Workload((*workload.batches, *batches))
