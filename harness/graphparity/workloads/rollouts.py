"""Reads rollouts from JSON Lines, a line at a time. It knows NeMo-RL, TRL, slime and OpenRLHF."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphparity.base.sizes import LARGEST_TOKEN_ID, MAX_ROLLOUT_LINE_BYTES, MAX_STEPS
from graphparity.errors import UsageError
from graphparity.stats.constants import ABOVE_ZERO
from graphparity.trace import Bools, Floats, Ints

SIDES = ("sampler", "trainer")
_LENGTH, _KEPT = "input_lengths", "sample_loss_mask"
_PROMPT_PADDING, _PADDING = "prompt_mask", "attention_mask"  # a 0 is a token that the model never saw
_RECORD = "no field holds {}, so have the trainer write them into each line"
_WANTED = dict.fromkeys(("tokens", "prompt"), "token ids") | dict.fromkeys(SIDES, "log-probabilities")
_WANTED["mask"] = "zeros and ones"
_MORE_MASKS = ("tool_mask", "env_mask")  # TRL's: a 0 is a token that the environment wrote


@dataclass(frozen=True)
class RolloutFields:
    """Where a line holds each list. A dot goes into an object. None takes a known trainer's name."""

    tokens: str | None = None
    prompt: str | None = None  # if it is not at the start of the tokens
    sampler: str | None = None
    trainer: str | None = None
    mask: str | None = None


# The one that fits a line best gives the fields that are not named.
_KNOWN = (
    RolloutFields("token_ids", None, "generation_logprobs", "prev_logprobs", "token_loss_mask"),  # NeMo-RL
    RolloutFields(  # TRL's batch, and then what its rollout_func returns
        "completion_ids", "prompt_ids", "sampling_per_token_logps", "old_per_token_logps", "completion_mask"
    ),
    RolloutFields("completion_ids", "prompt_ids", "logprobs", None, "completion_mask"),
    RolloutFields(
        "tokens", None, "rollout_log_probs", "log_probs", "loss_mask"
    ),  # slime's sample, and its batch
    RolloutFields("tokens", None, "rollout_log_probs", "log_probs", "loss_masks"),
    RolloutFields("sequences", None, "rollout_log_probs", "action_log_probs", "action_mask"),  # OpenRLHF
)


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
            data = _object(line)
            own = _fields_of(data, fields)
            rollouts = [_rollout(number, row, own, fields) for row in _rows(data, own)]
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
        for rollout in filter(None, rollouts):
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


def _fields_of(data: dict[str, Any], named: RolloutFields) -> RolloutFields:
    def fit(known: RolloutFields) -> tuple[bool, int]:
        present = [name for name in vars(known).values() if name and _field(data, name) is not None]
        return known.tokens in present and named.tokens in (None, known.tokens), len(present)

    best = max(_KNOWN, key=fit)
    return replace(best if fit(best)[0] else _KNOWN[0], **{role: x for role, x in vars(named).items() if x})


def _rows(data: dict[str, Any], fields: RolloutFields) -> list[dict[str, Any]]:
    """A line that holds a batch has an entry for each rollout in each of its lists."""
    tokens = _field(data, fields.tokens or "")
    if not (isinstance(tokens, list) and len(tokens) > 1 and all(isinstance(row, list) for row in tokens)):
        return [data]
    lists = {name: x for name, x in data.items() if isinstance(x, list) and len(x) == len(tokens)}
    return [data | {name: x[row] for name, x in lists.items()} for row in range(len(tokens))]


def _rollout(
    number: int, data: dict[str, Any], fields: RolloutFields, named: RolloutFields
) -> Rollout | None:
    lists: dict[str, Any] = {
        role: _numbers(data, name, role, bool(getattr(named, role))) for role, name in vars(fields).items()
    }
    prompt = np.zeros(0) if lists["prompt"] is None else lists["prompt"]
    ids = np.concatenate([prompt, lists["tokens"]])
    columns = {
        role: _aligned(own, len(ids), role) for role in (*SIDES, "mask") if (own := lists[role]) is not None
    }
    scored = _scored(columns.pop("mask", None), columns["sampler"], len(prompt), len(lists["sampler"]))
    for mask in (_numbers(data, name, "mask") for name in _MORE_MASKS):
        scored &= True if mask is None else _aligned(mask, len(ids), "mask").filled(1) != 0
    seen = np.ones(len(ids), dtype=bool)
    for name, length in ((_PROMPT_PADDING, len(prompt)), (_PADDING, len(ids))):
        if length and (mask := _numbers(data, name, "mask")) is not None:
            if len(mask) != length:
                raise UsageError(
                    f"{name!r} has {len(mask)} values for {length} tokens; correct it, or remove it"
                )
            seen[:length] &= mask.filled(0) != 0
    if (unpadded := _single(data, _LENGTH)) is not None and 0 < unpadded < len(ids) and not fields.prompt:
        seen[int(unpadded) :] = False
    ids, scored, columns = ids[seen], scored[seen], {side: each[seen] for side, each in columns.items()}
    if not ((ids >= 0) & (ids <= LARGEST_TOKEN_ID) & (ids == np.floor(ids))).all():
        raise UsageError("its tokens are not all token ids; name the right field with --tokens-field")
    scored[:1] = False  # nothing comes before it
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


def _aligned(values: Any, length: int, role: str) -> Any:
    """A list ends with the tokens. What it leaves out at their start is masked."""
    if len(values) > length:
        raise UsageError(
            f"the {role} has {len(values)} values for {length} tokens; "
            "if the prompt has a field of its own, name it with --prompt-field"
        )
    column = np.ma.array(np.zeros(length), mask=True)
    column[length - len(values) :] = values
    return column


def _scored(mask: Any | None, sampler: Any, prompt: int, listed: int) -> Bools:
    """The tokens that the sampler wrote. `listed` is how many values it has."""
    if mask is not None:
        return np.asarray(mask.filled(0) != 0)
    valued = ~np.ma.getmaskarray(sampler)
    valued[:prompt] &= sampler.filled(0)[:prompt] != 0
    # Then a 0 is a value, which may be false.
    if prompt or listed < len(sampler) - 1 or not valued[1:2].all():
        return np.asarray(valued)
    if len(sampler) > 1 and not sampler.filled(0).any():
        raise UsageError(
            "all of the sampler's values are 0, and nothing says where the prompt ends; "
            "name a mask with --mask-field, or the prompt with --prompt-field"
        )
    # The first zeros stand for the prompt.
    return np.asarray(valued & (np.cumsum(sampler.filled(0) != 0) > 0))


def _holds_list(value: Any, role: str) -> bool:
    """Whether any field could be named for this role."""
    if isinstance(value, dict):
        return any(_holds_list(each, role) for each in value.values())
    if not (isinstance(value, list) and value):
        return False
    if isinstance(value[0], list | dict):
        return _holds_list(value[0], role)
    kinds = set(map(type, value))
    return float in kinds if role in SIDES else kinds <= {int, bool}


def _numbers(data: dict[str, Any], sought: str | None, role: str, is_named: bool = False) -> Any | None:
    """The list as a masked array, in which a null is masked."""
    if not sought:
        return None
    if (value := _field(data, sought)) is None:
        is_null_mask = role == "mask" and _field(data, sought, absent=False) is None
        if role in ("tokens", "prompt", "sampler") or (is_named and not is_null_mask):
            has = ", ".join(name for name, x in list(data.items())[:12] if x is not None)[:300]
            fix = (
                f"name one with --{role}-field" if _holds_list(data, role) else _RECORD.format(_WANTED[role])
            )
            raise UsageError(f"it has no {sought!r}, but {has or 'nothing'}; {fix}")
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


def _field(data: Any, name: str, absent: Any = None) -> Any:
    for key in [name] if name in data else name.split("."):
        spelt = {own.strip().lower(): own for own in data} if isinstance(data, dict) else {}
        if key.lower() not in spelt:
            return absent
        data = data[key if key in data else spelt[key.lower()]]
    return data


def _single(data: dict[str, Any], name: str) -> float | None:
    value = _field(data, name)
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return value if isinstance(value, int | float) else None
