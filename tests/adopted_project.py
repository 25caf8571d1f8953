"""A user's project in the current folder, driven through the command line's own entry point."""

import json
from dataclasses import dataclass
from pathlib import Path

from graphparity.cli.main import main

GOLDEN = Path("golden/small.json")


def patch(name):
    return f'patch("adoption_faults:{name}")'


def case(**keys):
    """A `[[case]]` table that runs in about a second."""
    small = {
        "name": "small",
        "model": "adoption_faults:model",
        "modes": [patch("harmless")],
        "prompts": ["one prompt", "and another"],
        "steps": 4,
    }
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in (small | keys).items() if value is not None)
    return "[[case]]\n" + "".join(lines)


def configure(*tables):
    Path("graphparity.toml").write_text("\n".join(tables))


@dataclass(frozen=True)
class Ran:
    code: int
    out: str
    err: str


def command(capsys):
    def run(*words):
        code = main([str(word) for word in words])
        return Ran(code, *capsys.readouterr())

    return run
