"""Whether today's tokenizer and chat template still give a golden file's prompts, which it holds as ids."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from graphparity.base import registry
from graphparity.base.case import Case
from graphparity.base.prompt import Chat
from graphparity.base.runner import Facts
from graphparity.golden.record import Golden
from graphparity.workers.worker import worker_for
from graphparity.workloads.build import Encode

_apply_template: Callable[[Case, dict[int, Chat], datetime], list[list[int]]] = registry.CHAT_TEMPLATE
# Some templates write today's date. These differ in every field, and so show where it stands.
_TIMES = (datetime(1999, 12, 31, 23, 59, 58, tzinfo=UTC), datetime(2104, 3, 2, 4, 5, 6, tzinfo=UTC))


def changed_tokenizer(golden: Golden, case: Case, facts: Facts, encode: Encode) -> str | None:
    prompts = case.prompts or ()
    if prompts and not any(isinstance(prompt, str | Chat) for prompt in prompts):
        return None
    if golden.reference.spelling and facts.spelling and golden.reference.spelling != facts.spelling:
        return "the tokenizer changed: it spells the same sentence with other token ids"
    stored = dict(enumerate((request.prompt for request in golden.workload.requests), start=1))
    texts = {number: prompt for number, prompt in enumerate(prompts, start=1) if isinstance(prompt, str)}
    for number, ids in zip(texts, encode(list(texts.values())), strict=True):
        if tuple(ids) != stored[number]:
            return f"the tokenizer changed: {_difference(number, stored[number], ids)}"
    chats = {number: prompt for number, prompt in enumerate(prompts, start=1) if isinstance(prompt, Chat)}
    if not chats:
        return None
    with worker_for(case, "the chat template") as worker:
        by_time = [worker.call(_apply_template, case, chats, time) for time in _TIMES]
    for number, *renderings in zip(chats, *by_time, strict=True):
        if not _fits(stored[number], [tuple(ids) for ids in renderings]):
            difference = _difference(number, stored[number], renderings[0])
            return f"the chat template or the tokenizer changed: {difference}"
    return None


def _difference(number: int, stored: Sequence[int], today: Sequence[int]) -> str:
    return f"prompt {number} has other token ids, from its token {_shared([stored, today]) + 1} on"


def _fits(stored: tuple[int, ...], renderings: Sequence[tuple[int, ...]]) -> bool:
    """Whether `stored` is the same prompt, but for the stretch where a template writes the date."""
    if len(set(renderings)) == 1:
        return stored == renderings[0]
    backwards = [ids[::-1] for ids in renderings]
    same_start = _shared([stored, *renderings]) == _shared(renderings)
    return same_start and _shared([stored[::-1], *backwards]) == _shared(backwards)


def _shared(sequences: Sequence[Sequence[int]]) -> int:
    """How many tokens they all begin with."""
    differing = (place for place, ids in enumerate(zip(*sequences, strict=False)) if len(set(ids)) > 1)
    return next(differing, min(map(len, sequences)))
