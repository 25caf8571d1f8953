"""The shell command that runs a case again."""

import json
import shlex
from collections.abc import Sequence
from itertools import chain

from graphparity.base.case import Case
from graphparity.base.engine import engine_of
from graphparity.base.environment import is_secret
from graphparity.base.schema import to_data

_FLAGS = (
    "dtype",
    "device",
    "quantization",
    "steps",
    "batch_size",
    "effort",
    "sampling",
    "atol",
    "decode_atol",
    "top_k",
)
_SWITCHES = {
    "strict_prefill": "--strict-prefill",
    "trust_remote_code": "--trust-remote-code",
    "twin": "--no-twin",
    "update_weights": "--update-weights",
    "exact": "--exact",
    "fail_fast": "--fail-fast",
}


def rerun_command(case: Case) -> str:
    sides = [word for mode in case.modes for word in ("--mode", str(mode))]
    if case.reference.parts or (any(map(engine_of, case.modes)) and not case.sampling):
        sides += ["--reference", str(case.reference)]
    return command_line("check", case, sides)


def command_line(command: str, case: Case, sides: Sequence[str]) -> str:
    words = ["graphparity", command, case.model, *sides, *changed_flags(case, _FLAGS)]
    if case.modules is not None:
        words.append("--modules" if case.modules else "--no-modules")
    if case.cache is not None:
        words.append("--cache" if case.cache else "--no-cache")
    if case.prompt_file:
        words += ["--prompts", case.prompt_file]
        words += [f"--prompt-field={case.prompt_field}"] * bool(case.prompt_field)
    elif case.prompts:
        words += [f"--prompt-json={json.dumps(to_data(case.prompts))}"]
    if case.golden_answers:
        words += [f"--golden-answers={json.dumps(case.golden_answers)}"]
    env = {name: value for name, value in case.env.items() if not is_secret(name, value)}
    unset = [word for name, value in env.items() if value is None for word in ("-u", name)]
    settings = unset + [f"{name}={value}" for name, value in env.items() if value is not None]
    return shlex.join([*(["env", *settings] if settings else []), *words, "--seed", str(case.seed)])


def changed_flags(case: Case, names: Sequence[str]) -> list[str]:
    """The flags for these options and for the switches, where they differ from their defaults."""
    changed = {name for name in (*names, *_SWITCHES) if getattr(case, name) != getattr(Case, name)}
    valued = [(f"--{name.replace('_', '-')}", str(getattr(case, name))) for name in names if name in changed]
    return [*chain(*valued), *(flag for name, flag in _SWITCHES.items() if name in changed)]
