"""A golden file on disk: its name, and its JSON, which has one line a step. docs/goldens.md specifies it."""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphparity.base import checksum
from graphparity.base.errors import UsageError
from graphparity.base.files import LFS_POINTER, read_text, require_readable_size, write_text
from graphparity.base.limits import LARGEST_TOKEN_ID, MAX_NESTING, require_shallow
from graphparity.base.rule_number import FIRST_RULE, newer_rule
from graphparity.base.schema import from_data, to_data
from graphparity.golden.record import Golden, by_request, numbers_of
from graphparity.rule.noise import flaw_of

DEFAULT_FOLDER = "golden"
KIND = "graphparity golden"

_LONGEST_STEM = 120
_HEAD_BYTES = 400
SCHEMA = 1

_CONFLICT = re.compile(r"^(<{7}|={7}|>{7})(\s|$)", re.MULTILINE)
_ORDER = (
    "rule",
    "name",
    "case",
    "weights",
    "provenance",
    "reference",
    "noise",
    "workload",
    "steps",
    "routes",
)
# How many levels of each field get lines of their own.
_DEPTHS = {"case": 1, "provenance": 1, "noise": 2, "workload": 4, "steps": 1, "routes": 2}


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._]+", "-", text).strip("-.")


def file_name(name: str) -> str:
    """One plain file name, whatever the case is called. A name that had to change gets a hash."""
    stem = slug(name)[:_LONGEST_STEM]
    if stem != name or not stem:
        mark = hashlib.sha256(name.encode("utf-8", "backslashreplace")).hexdigest()[:8]
        stem = f"{stem}-{mark}".lstrip("-")
    return f"{stem}.json"


def orphans(folder: Path, names: Iterable[str]) -> list[Path]:
    """Golden files that none of these cases owns. Other files and subfolders are never counted."""
    owned = {file_name(name).lower() for name in names}
    return [path for path in sorted(folder.glob("*.json")) if path.name.lower() not in owned and _ours(path)]


def _ours(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return f'"{KIND}"'.encode() in file.read(_HEAD_BYTES).replace(b"\0", b"")
    except OSError:  # another run has just removed it, or it is someone else's
        return False


class Unreadable(UsageError):
    """A golden file cannot be read. The message says what is wrong; the caller says what to do."""


class Damaged(Unreadable):
    """A golden file is corrupt. Unlike other unreadable files, an update may replace it."""


def write_golden(path: Path, golden: Golden) -> None:
    data = to_data(golden)
    data["steps"] = [
        {key: value for key, value in step.items() if value is not None and (key != "jump" or value)}
        for step in data["steps"]
    ]
    write_fields(path, {key: data[key] for key in _ORDER if key != "routes" or data[key]}, _DEPTHS)


def write_fields(path: Path, fields: dict[str, Any], depths: dict[str, int]) -> None:
    if path.resolve().parent != path.parent.resolve():
        raise UsageError(f"{path} is a link that leaves the golden folder; remove it")
    fields = {"kind": KIND, "schema": SCHEMA, **fields}
    fields[checksum.KEY] = checksum.checksum_of(fields)
    lines = (f' "{key}": {_laid_out(value, depths.get(key, 0), 1)}' for key, value in fields.items())
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    require_readable_size(path, text)
    write_text(path, text)


def read_fields(path: Path) -> dict[str, Any]:
    """Read the JSON fields of a model's or an op's golden file, and verify their checksum."""
    return _unaltered(path, _fields(path))


def _unaltered(path: Path, data: dict[str, Any]) -> dict[str, Any]:
    if checksum.is_altered(data):
        raise Damaged(f"{path} is damaged: {checksum.ALTERED}")
    return data


def _fields(path: Path) -> dict[str, Any]:
    try:
        text = read_text(path)
    except UsageError as error:
        raise Unreadable(str(error)) from None
    data = _parse(path, text)
    if not isinstance(data, dict) or data.get("kind") != KIND or type(data.get("schema")) is not int:
        raise Unreadable(f"{path} is not a golden file; move it away, or rename the case")
    if data["schema"] > SCHEMA:
        raise Unreadable(
            f"{path} has format version {data['schema']}, newer than {SCHEMA}; upgrade graphparity"
        )
    if problem := newer_rule(data):
        raise Unreadable(f"{path} {problem}")
    return data


def read_golden(path: Path) -> Golden:
    data = _fields(path)
    try:
        golden = from_data(Golden, data, "golden", ignore_unknown=True)
        problem = _inconsistency(golden)
    except UsageError as error:
        problem = str(error)
    if problem:
        raise Damaged(f"{path} is damaged: {problem}")
    _unaltered(path, data)  # last, since it cannot say what is wrong
    # A fixed tolerance takes no limit from the file.
    return replace(golden, sealed=checksum.KEY in data or golden.noise is None)


def _parse(path: Path, text: str) -> Any:
    if marker := _CONFLICT.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        raise Damaged(f"{path}, line {line}: it holds merge-conflict markers")
    if text.startswith(LFS_POINTER):
        raise Unreadable(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
    try:
        require_shallow(data := json.loads(text), path)
    except json.JSONDecodeError as error:
        raise Damaged(f"{path}, line {error.lineno}: it is truncated, or not JSON ({error.msg})") from None
    except (ValueError, RecursionError):
        cause = f"it is nested over {MAX_NESTING} levels deep, or a number is too large"
        raise Damaged(f"{path} is damaged: {cause}") from None
    return data


def _inconsistency(golden: Golden) -> str | None:
    requests, steps = golden.workload.requests, golden.steps
    if golden.rule < FIRST_RULE:
        return f"there is no rule {golden.rule}"
    if not steps or any(not 0 <= step.request < len(requests) for step in steps):
        return "its steps are not those of its workload"
    for number, (request, own) in enumerate(zip(requests, by_request(golden), strict=True)):
        if len(own) > request.steps or not request.ends_with([step.token for step in own]):
            return f"request {number} has {len(own)} of {request.steps} steps"
    if (
        (prompts := golden.case.get("prompts"))
        and isinstance(prompts, list)
        and len(prompts) != len(requests)
    ):
        return f"it has {len(requests)} requests for {len(prompts)} prompts"
    vocabulary = min(golden.reference.vocabulary, LARGEST_TOKEN_ID + 1)
    for step in steps:
        if not 0 < len(step.probes) == len(step.values) == len(steps[0].probes):
            return f"a step of request {step.request} lacks some of its probes or values"
        if not all(0 <= token < vocabulary for token in (step.token, *step.probes)):
            return f"a step of request {step.request} has a token id outside the vocabulary"
        numbers = (step.logprob, step.jump, step.logit_scale or 0.0, step.vocab_mean or 0.0)
        if not all(map(math.isfinite, numbers)) or not all(value < math.inf for value in step.values):
            return f"a step of request {step.request} holds NaN or infinity"
        if step.jump < 0 or not 0 <= (step.vocab_nonfinite or 0) <= vocabulary:
            return f"a step of request {step.request} has an impossible jump or count"
    if golden.noise is None:
        return None if golden.case.get("tolerance") in ("fixed", "exact") else "it lacks its noise"
    if not (flaw := flaw_of(golden.noise)):
        numbers_of(golden)
    return flaw


def _laid_out(value: Any, depth: int, indent: int) -> str:
    if depth == 0 or not value or not isinstance(value, dict | list):
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    if isinstance(value, dict):
        ends = "{}"
        items = [f"{json.dumps(key)}: {_laid_out(x, depth - 1, indent + 1)}" for key, x in value.items()]
    else:
        ends, items = "[]", [_laid_out(item, depth - 1, indent + 1) for item in value]
    inside = ",\n".join(" " * (indent + 1) + item for item in items)
    return f"{ends[0]}\n{inside}\n{' ' * indent}{ends[1]}"
