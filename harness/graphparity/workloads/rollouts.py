"""Reads rollouts from JSON Lines, one line at a time. By default the fields are those of NeMo-RL's dump."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphparity.base.sizes import LARGEST_TOKEN_ID, MAX_ROLLOUT_LINE_BYTES, MAX_STEPS
from graphparity.errors import UsageError
from graphparity.stats.constants import ABOVE_ZERO
from graphparity.trace import Bools, Floats, Ints

SIDES = ("sampler", "trainer")
_USUAL = {
    "tokens": "token_ids",
    "sampler": "generation_logprobs",
    "trainer": "prev_logprobs",
    "mask": "token_loss_mask",
}
_LENGTH, _KEPT = "input_lengths", "sample_loss_mask"


@dataclass(frozen=True)
class RolloutFields:
    """Where a line holds each list. A dot goes into an object. None takes NeMo-RL's name."""

    tokens: str | None = None
    prompt: str | None = None  # if it is not at the start of the tokens
    sampler: str | None = None
    trainer: str | None = None
    mask: str | None = None


@dataclass(frozen=True, eq=False)
class Rollout:
    line: int
    tokens: Ints  # up to the last that is scored
    first: int  # the position of the first that is
    scored: Bools  # from there on, as are the values
    values: dict[str, Floats]  # by side


def read_rollouts(path: Path, fields: RolloutFields) -> Iterator[Rollout]:
    """Each line that has a token to score."""
    sides = None
    for number, line in _lines(path):
        try:
            rollout = _rollout(number, _object(line), fields)
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
        if rollout:
            if (sides := sides or rollout.values.keys()) != rollout.values.keys():
                raise UsageError(
                    f"{path}, line {number}: only some lines have the trainer's values; split it"
                )
            yield rollout


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is no plain file, and it is read several times; save it as one")
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if wide else "utf-8", newline=None) as file:
            while line := file.readline(MAX_ROLLOUT_LINE_BYTES + 1):
                number += 1
                if len(line) > MAX_ROLLOUT_LINE_BYTES:
                    limit = MAX_ROLLOUT_LINE_BYTES // 2**20
                    raise UsageError(f"{path}, line {number} is over {limit} MiB; give each rollout a line")
                if line := line.lstrip("\ufeff").strip():  # files that were joined keep their marks
                    yield number, line
    except UnicodeError:
        raise UsageError(
            f"{path} is not UTF-8 text, and pickles are never loaded; write the rollouts as JSON Lines"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _object(line: str) -> dict[str, Any]:
    try:
        data = json.loads(line)
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise UsageError(f"{line[:30]!r} does not begin a whole JSON object; write one rollout on each line")
    return data


def _rollout(number: int, data: dict[str, Any], fields: RolloutFields) -> Rollout | None:
    lists = {role: _numbers(data, getattr(fields, role), role) for role in vars(fields)}
    ids = np.concatenate([each for each in (lists["prompt"], lists["tokens"]) if each is not None])
    if not ((ids >= 0) & (ids <= LARGEST_TOKEN_ID) & (ids == np.floor(ids))).all():
        raise UsageError("its tokens are not all token ids; name the right field with --tokens-field")
    columns = {}
    for role in (*SIDES, "mask"):
        if (own := lists[role]) is not None:
            if len(own) > len(ids):
                raise UsageError(
                    f"the {role} has {len(own)} values for {len(ids)} tokens; "
                    "if the prompt has a field of its own, name it with --prompt-field"
                )
            columns[role] = np.ma.array(np.zeros(len(ids)), mask=True)
            columns[role][len(ids) - len(own) :] = own  # they end alike
    # With no mask, the sampler's nulls and its zeros at the start stand for tokens that it did not write.
    written = (np.cumsum(columns["sampler"].filled(0) != 0) > 0) & ~np.ma.getmaskarray(columns["sampler"])
    scored = columns.pop("mask", np.ma.array(written)).filled(0) != 0
    scored[:1] = False  # nothing comes before it
    if (length := _single(data, _LENGTH)) is not None and 0 < length < len(ids) and not fields.prompt:
        scored[int(length) :] = False
    if _single(data, _KEPT) == 0 or not scored.any():
        return None
    first, end = int(scored.argmax()), len(ids) - int(scored[::-1].argmax())
    if end - first > MAX_STEPS:
        raise UsageError(f"it scores over {MAX_STEPS:,} positions; cut it short")
    values = {side: each.filled(0.0)[first:end] for side, each in columns.items()}
    for side, each in values.items():
        if (missing := scored & np.ma.getmaskarray(columns[side])).any():
            raise UsageError(
                f"the {side} has no value at position {missing.argmax()}, which is scored; a null may be a "
                "NaN, so mend the line, or leave the token out with a 0 in the mask (--mask-field)"
            )
        if (each[scored[first:end]] > ABOVE_ZERO).any():
            raise UsageError(f"the {side} has values above 0; name its log-probabilities with --{side}-field")
    return Rollout(number, np.asarray(ids[:end], dtype=np.int64), first, scored[first:end], values)


def _numbers(data: dict[str, Any], name: str | None, role: str) -> Any | None:
    """The list as a masked array, in which a null is masked."""
    if not (sought := name or _USUAL.get(role)):
        return None
    if (value := _field(data, sought)) is None:
        if name or role in ("tokens", "sampler"):
            has = ", ".join(list(data)[:12])[:300]
            raise UsageError(f"it has no {sought!r}, but {has or 'nothing'}; name one with --{role}-field")
        return None
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):  # a batch of one
        value = value[0]
    if not isinstance(value, list) or not set(map(type, value)) <= {int, float, bool, type(None)}:
        raise UsageError(f"{sought!r} is not a list of numbers; name another with --{role}-field")
    try:
        numbers = np.array(value, dtype=float)
    except OverflowError:
        raise UsageError(f"{sought!r} holds a number that is too large; correct it") from None
    return numbers if role in ("tokens", "prompt") else np.ma.array(numbers, mask=[x is None for x in value])


def _field(data: Any, name: str) -> Any:
    for key in [name] if name in data else name.split("."):
        spelt = {own.strip().lower(): own for own in data} if isinstance(data, dict) else {}
        if key.lower() not in spelt:
            return None
        data = data[key if key in data else spelt[key.lower()]]
    return data


def _single(data: dict[str, Any], name: str) -> float | None:
    value = _field(data, name)
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return value if isinstance(value, int | float) else None
