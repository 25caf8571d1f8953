"""What has changed since a golden file was written, in words."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from graphparity.base.check import Check

_LONGEST_VALUE = 60


def with_provenance(check: Check, stored: Mapping[str, Any], today: Mapping[str, Any]) -> Check:
    """The check with what changed in the provenance: as a regression's likely cause, or else as a note."""
    changed = changed_provenance(stored, today)
    if not check.findings:
        return replace(check, notes=(*check.notes, *changed))
    unchanged = "your code, its settings or another library, since the file's provenance is still today's"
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
