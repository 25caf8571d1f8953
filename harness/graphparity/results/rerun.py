"""The shell command that runs a case again."""

import json
import shlex
from collections.abc import Collection, Sequence

from graphparity.base.schema import to_data
from graphparity.case import DEFAULTS, OPTIONS, Case, flag_of
from graphparity.engine import engine_of
from graphparity.environment import is_hidden, is_secret


def rerun_command(case: Case) -> str:
    sides = [word for mode in case.modes for word in ("--mode", str(mode))]
    if case.reference.parts or (any(map(engine_of, case.modes)) and not case.sampling):
        sides += ["--reference", str(case.reference)]
    return command_line("check", case, sides)


def command_line(command: str, case: Case, sides: Sequence[str]) -> str:
    words = ["graphparity", command, case.model, *sides]
    words += changed_flags(case, OPTIONS.keys() - {"reference", "seed", "timeout"})
    if case.prompt_file:
        words += ["--prompts", case.prompt_file]
    elif case.prompts:
        words += [f"--prompt-json={json.dumps(to_data(case.prompts))}"]
    env = {name: value for name, value in case.env.items() if not is_hidden(name, value)}
    unset = [word for name, value in env.items() if value is None for word in ("-u", name)]
    settings = unset + [f"{name}={value}" for name, value in env.items() if value is not None]
    line = shlex.join([*(["env", *settings] if settings else []), *words, "--seed", str(case.seed)])
    # A hidden one may decide the verdict, so the shell is made to ask for it.
    needed = (name for name in case.env if name not in env and not is_secret(name, case.env[name]))
    return (
        "".join(f'{name}="${{{name}?}}" ' for name in needed if name.isidentifier() and name.isascii()) + line
    )


def changed_flags(case: Case, names: Collection[str]) -> list[str]:
    """The flags for those of these options that differ from their defaults."""
    words = []
    for name, value in case.given().items():
        if name in names and OPTIONS[name].help:
            if isinstance(value, bool):
                words.append(flag_of(name if value or DEFAULTS[name] else f"no_{name}"))
                continue
            for each in value if OPTIONS[name].repeats and isinstance(value, tuple) else [value]:
                text = json.dumps(each) if isinstance(each, tuple) else str(each)
                words += [f"{flag_of(name)}={text}"] if text[0] in "-[" else [flag_of(name), text]
    return words
