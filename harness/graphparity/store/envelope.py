"""What every stored file has: JSON with a schema, and a checksum over the numbers that set limits.

Damage to any other number shows as a difference.
"""

import json
import re
from pathlib import Path
from typing import Any

from graphparity.base.files import LFS_POINTER, read_text, write_text
from graphparity.base.schema import digest_of
from graphparity.base.sizes import MAX_FILE_BYTES, MAX_NESTING, require_shallow
from graphparity.errors import UsageError

GOLDEN_KIND = "graphparity golden"
CHECKSUM, DATA_CHECKSUM = "limits_checksum", "data_checksum"
_CONFLICT = re.compile(r"^(<{7}|={7}|>{7})(\s|$)", re.MULTILINE)
# By name, wherever they stand: in a trace, or in an op's golden file.
_WHOLE = ("rule", "noise", "effects", "routes", "jump", "logit_scale")
_WHOLE_OF_OPS = ("coarsest", "format", "exact", "reach", "unwritten")
_PRESENT = ("vocab_mean", "vocab_nonfinite")  # without one, a clause of the rule is left out
_HOLDERS = ("steps", "requests", "anchor")


class Unreadable(UsageError):
    """A stored file cannot be read. The message says what is wrong; the caller says what to do."""


class Damaged(Unreadable):
    """It is corrupt. Unlike other unreadable files, an update may replace it."""


def read_fields(path: str | Path, newest: int) -> dict[str, Any]:
    try:
        return parse_fields(read_text(path), path, newest)
    except Damaged:
        raise
    except UsageError as error:
        raise Unreadable(str(error)) from None


def parse_fields(text: str, path: str | Path, newest: int) -> dict[str, Any]:
    """A file's fields, if its schema is at most `newest`. JSON that is no object has none."""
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
        cause = f"it is nested too deep, over the limit of {MAX_NESTING} levels, or a number is too large"
        raise Damaged(f"{path} is damaged: {cause}") from None
    fields = data if isinstance(data, dict) else {}
    if type(schema := fields.get("schema")) is int and schema > newest:
        raise Unreadable(f"{path} has schema {schema}, newer than {newest}; upgrade graphparity")
    return fields


def read_golden_fields(path: Path, newest: int) -> dict[str, Any]:
    fields = read_fields(path, newest)
    if fields.get("kind") != GOLDEN_KIND or type(fields.get("schema")) is not int:
        raise Unreadable(f"{path} is not a golden file; move it away, or rename the case")
    return fields


def sealed_text(fields: dict[str, Any], depth: int) -> str:
    """The fields and their checksum as JSON. So many levels get lines of their own, for a readable diff."""
    return _laid_out(fields | {CHECKSUM: checksum_of(fields)}, depth, 0) + "\n"


def write_fields(path: str | Path, fields: dict[str, Any], depth: int) -> None:
    if "kind" in fields and Path(path).resolve().parent != Path(path).parent.resolve():
        raise UsageError(f"{path} is a link that leaves the golden folder; remove it")
    if len(text := sealed_text(fields, depth)) > MAX_FILE_BYTES:  # it could not be read back
        raise UsageError(
            f"{path} would be over the limit of {MAX_FILE_BYTES // 2**20} MiB; "
            "use fewer prompts or steps, or a smaller top_k"
        )
    write_text(path, text)


def require_unaltered(path: str | Path, fields: dict[str, Any]) -> None:
    """A file may have no checksum: other engines write traces too."""
    for key, expected in ((CHECKSUM, checksum_of), (DATA_CHECKSUM, data_checksum_of)):
        if key in fields and fields[key] != expected(fields):
            raise Damaged(f"{path} is damaged: the numbers that set its limits do not fit its checksum")


def _laid_out(value: Any, depth: int, indent: int) -> str:
    is_table = isinstance(value, dict) or (
        isinstance(value, list) and value and isinstance(value[0], dict | str)
    )
    if not (depth and value and is_table):
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    if isinstance(value, dict):
        ends = "{}"
        items = [f"{json.dumps(key)}: {_laid_out(x, depth - 1, indent + 1)}" for key, x in value.items()]
    else:
        ends, items = "[]", [_laid_out(item, depth - 1, indent + 1) for item in value]
    inside = ",\n".join(" " * (indent + 1) + item for item in items)
    return f"{ends[0]}\n{inside}\n{' ' * indent}{ends[1]}"


def checksum_of(fields: dict[str, Any]) -> str:
    return digest_of(_covered(fields))[:16]


def data_checksum_of(fields: dict[str, Any]) -> str:
    """Of an op's values. Their distance from the exact ones sets limits too, and `CHECKSUM` omits them."""
    data = {name: _spelt(value.get("data", [])) for name, value in fields.get("values", {}).items()}
    return digest_of(data)[:16]


def _covered(data: Any) -> Any:
    if isinstance(data, list):
        return [_covered(item) for item in data]
    if not isinstance(data, dict):
        return None
    covered = {key: _spelt(data[key]) for key in (*_WHOLE, *_WHOLE_OF_OPS) if key in data}
    covered |= {key: True for key in _PRESENT if data.get(key) is not None}
    covered |= {key: _covered(data[key]) for key in _HOLDERS if key in data}
    if isinstance(tensors := data.get("values"), dict):
        covered["values"] = {name: _covered(tensor) for name, tensor in tensors.items()}
    return covered


def _spelt(value: Any) -> Any:
    """`value` with whole floats as ints, because a JSON formatter may rewrite 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _spelt(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelt(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
