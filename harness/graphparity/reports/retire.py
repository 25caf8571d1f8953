"""Retires an earlier run's report, so that a run which never finishes leaves no pass behind."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from graphparity.base.files import write_text
from graphparity.errors import UsageError
from graphparity.results.check import Verdict
from graphparity.store.envelope import read_fields
from graphparity.store.fields import FORMAT, TRACE_SCHEMA

_UNFINISHED = "a later run was to replace this result, and has not finished; these checks are the old ones"
_STALE_TRACE = "a later `graphparity record` was to replace this trace, and has not finished; record it again"
_HEAD_BYTES = 1000
# How each of our reports begins. Any other file is the user's, and is left alone.
_JSON = re.compile(rb'\s*\{\s*"schema":\s*\d+,\s*"verdict":\s*"(pass|mismatch|unverified)",')
_OTHERS = re.compile(
    rb'<\?xml [^>]*>\s*<testsuites [^>]*>\s*<testsuite name="graphparity" '
    rb"|## graphparity\s+\*\*(The gate (passes|fails):|Shard \d+/\d+ )"
    rb'|<!doctype html>\s*<html lang="en">\s*<head>\s*(<meta [^>]*>\s*)+<title>graphparity</title>'
)


def retire(path: str | Path, inputs: Sequence[str] = ()) -> None:
    """Mark our JSON at `path` unfinished, or remove another report of ours. An input loses only a pass."""
    with suppress(OSError, ValueError, RuntimeError):  # a bad path is refused later, with its cause
        file = Path(path).resolve()
        if not file.is_file() or not os.access(file, os.W_OK):
            return
        with file.open("rb") as opened:
            head = opened.read(_HEAD_BYTES)
        is_input = any(map(file.samefile, inputs))
        if found := _JSON.match(head):
            if not is_input or found[1].decode() == Verdict.PASS:
                _mark_unfinished(file)
        elif _OTHERS.match(head) and not is_input:
            file.unlink()


def retire_trace(path: str | Path) -> None:
    """Give the trace at `path` a doubt, so that it stays whole and `compare` cannot pass on it."""
    with suppress(OSError, ValueError, RuntimeError, UsageError):
        if Path(path).is_file() and os.access(path, os.W_OK):
            fields = read_fields(path, TRACE_SCHEMA)
            doubts = fields.get("doubts", [])
            if fields.get("format") == FORMAT and "kind" not in fields and isinstance(doubts, list):
                _replace(
                    Path(path), fields | {"doubts": [_STALE_TRACE, *(x for x in doubts if x != _STALE_TRACE)]}
                )


def _mark_unfinished(file: Path) -> None:
    """Keep the checks, which `--compare` and `explain` may still read."""
    data = json.loads(file.read_bytes())
    if data.keys().isdisjoint(("checks", "trials")):
        return
    if isinstance(data.get("shard"), dict):
        data["shard"]["rows"] = None
    _replace(file, data | {"verdict": Verdict.UNVERIFIED, "unfinished": _UNFINISHED})


def _replace(file: Path, data: dict[str, Any]) -> None:
    try:
        write_text(file, json.dumps(data) + "\n")
    except UsageError:  # on a full disk, no result is better than an old pass
        file.unlink()
