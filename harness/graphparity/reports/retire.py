"""Retires an earlier run's report, so that a run which never finishes leaves no pass behind."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from graphparity.base.files import write_text
from graphparity.errors import UsageError
from graphparity.results.check import Verdict

_UNFINISHED = "a later run was to replace this result, and has not finished; these checks are the old ones"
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


def _mark_unfinished(file: Path) -> None:
    """Keep the checks, which `--compare` and `explain` may still read."""
    data = json.loads(file.read_bytes())
    if data.keys().isdisjoint(("checks", "trials")):
        return
    if isinstance(data.get("shard"), dict):
        data["shard"]["rows"] = None
    try:
        write_text(file, json.dumps(data | {"verdict": Verdict.UNVERIFIED, "unfinished": _UNFINISHED}) + "\n")
    except UsageError:  # on a full disk, no result is better than an old pass
        file.unlink()
