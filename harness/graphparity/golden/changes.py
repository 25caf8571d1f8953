"""What has changed since a golden file was written, in words."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from graphparity.base import registry
from graphparity.base.judgement import Judgement
from graphparity.base.prompt import Chat
from graphparity.case import Case
from graphparity.judges.pairs import align
from graphparity.results.check import OpenCheck
from graphparity.runner import Facts
from graphparity.stats.noise import probe_errors
from graphparity.store.baseline import Recording
from graphparity.workers.worker import worker_for
from graphparity.workloads.build import Encode

_LONGEST_VALUE = 60
_apply_template: Callable[[Case, dict[int, Chat], datetime], list[list[int]]] = registry.CHAT_TEMPLATE
# Some templates write today's date. These differ in every field, and so show where it stands.
_TIMES = (datetime(1999, 12, 31, 23, 59, 58, tzinfo=UTC), datetime(2104, 3, 2, 4, 5, 6, tzinfo=UTC))


def with_provenance(check: OpenCheck, stored: Mapping[str, Any], today: Mapping[str, Any]) -> OpenCheck:
    """The check with what changed in the provenance: as a regression's likely cause, or else as a note."""
    changed = changed_provenance(stored, today)
    if not check.findings:
        return check + Judgement(notes=tuple(changed))
    unchanged = "your code, its settings or another library, since the recorded versions are unchanged"
    return replace(check, likely_cause=changed[0] if changed else unchanged)


def changed_provenance(stored: Mapping[str, Any], today: Mapping[str, Any]) -> list[str]:
    changes = "; ".join(differences(stored, today))
    return [f"since the file was written: {changes}"] if changes else []


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for key in after:
        if key in before and (was := before[key]) != (now := after[key]):
            if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
                place = next(place for place in range(len(was)) if was[place] != now[place])
                key, was, now = f"item {place + 1} of {key}", was[place], now[place]
            yield f"{key} was {_shown(was)}, and is {_shown(now)}"


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"a list of {len(value)}"
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def changed_numbers(old: Recording, new: Recording) -> list[str]:
    if old.workload != new.workload:
        return [
            f"the workload changed: it had {len(old.trace.tokens)} steps, and has {len(new.trace.tokens)}"
        ]
    pairs = align(old.trace, new.trace)  # later steps have another context
    before, after = pairs.reference_rows, pairs.candidate_rows
    diverged = (old.trace.tokens[before] != new.trace.tokens[after]).sum()
    errors, seen = probe_errors(old.trace, before, new.trace, after, old.trace.top_ids[before])
    worst = (moves := np.abs(np.where(seen, errors, 0.0)).max(axis=1)).argmax()
    place = f"request {pairs.requests[worst]}, step {pairs.steps[worst]}"
    lines = [
        f"{diverged} of {len(old.workload.requests)} requests now choose other tokens",
        f"log-probabilities moved by up to {moves[worst]:.3g} ({place})",
    ]
    if old.measured and new.measured:
        was, now = (measured.noise.levels["spread"].rms for measured in (old.measured, new.measured))
        lines.append(f"the noise was {was:.2g}, and is {now:.2g}")
    return lines


def changed_tokenizer(golden: Recording, case: Case, facts: Facts, encode: Encode) -> str | None:
    """Whether today's tokenizer and chat template still give the file's prompts, which it holds as ids."""
    prompts = dict(enumerate(case.prompts or (), start=1))
    texts = {number: prompt for number, prompt in prompts.items() if isinstance(prompt, str)}
    chats = {number: prompt for number, prompt in prompts.items() if isinstance(prompt, Chat)}
    if prompts and not (texts or chats):
        return None
    if golden.spelling and facts.spelling and golden.spelling != facts.spelling:
        return "the tokenizer changed: it spells the same sentence with other token ids"
    stored = {request.prompt for request in golden.workload.requests}  # a weight update repeats some
    for number, ids in zip(texts, encode(list(texts.values())), strict=True):
        if tuple(ids) not in stored:
            return f"the tokenizer changed: {_difference(number, stored, ids)}"
    if not chats:
        return None
    with worker_for(case, "the chat template") as worker:
        by_time = [list(map(tuple, worker.call(_apply_template, case, chats, time))) for time in _TIMES]
    for number, *renderings in zip(chats, *by_time, strict=True):
        if renderings[0] not in stored and not any(_fits(each, renderings) for each in stored):
            return f"the chat template or the tokenizer changed: {_difference(number, stored, renderings[0])}"
    return None


def _difference(number: int, stored: Iterable[Sequence[int]], today: Sequence[int]) -> str:
    first = max(_shared([each, today]) for each in stored) + 1
    return f"prompt {number} has other token ids, from its token {first} on"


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
