"""Writes docs/reference.md from the code. Run it after changing a command, a flag, a mode or a finding."""

import argparse
from pathlib import Path

from graphparity.base import registry
from graphparity.cli.main import build_parser
from graphparity.mode import part_class
from graphparity.ops.outcome import KINDS
from graphparity.results.kinds import MODEL_KINDS

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"


def table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join("|" + "|".join(cell.replace("|", "\\|") for cell in line) + "|" for line in lines)


def flag_rows(parser):
    for action in parser._actions:
        if action.option_strings and action.help and action.dest != "help":
            value = action.metavar or "/".join(action.choices or ())
            spelt = f"{max(action.option_strings[:2], key=lambda flag: flag.startswith('--'))} {value}"
            yield f"`{spelt.strip()}`", action.help % vars(action)


def reference():
    actions = build_parser()._actions
    commands = next(each.choices for each in actions if isinstance(each, argparse._SubParsersAction))
    modes = ((name, part_class(name)) for name in registry.PARTS)
    kinds = [(f"`{'`, `'.join(names.split(', '))}`", meaning) for names, meaning in MODEL_KINDS.items()]
    sections = [
        "# Commands, flags, modes and findings",
        "`scripts/write_reference.py` makes this page from the code. `--help` lists each command's flags.",
        "## Commands",
        table(["Command", "Does"], [(f"`{name}`", each.description) for name, each in commands.items()]),
        "## Flags of check",
        "Most are also keywords of `check` in Python, and keys of a case in the config.",
        table(["Flag", "Meaning"], flag_rows(commands["check"])),
        "## Modes",
        table(
            ["Part", "Stage", "Runs"],
            [(f"`{n}`", x.stage.name.lower(), x.__doc__.split("\n")[0]) for n, x in modes],
        ),
        "## Findings about a model",
        table(["Kind", "Meaning"], kinds),
        "## Findings about a kernel",
        table(["Kind", "Meaning"], [(f"`{name}`", meaning) for name, meaning in KINDS.items()]),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
