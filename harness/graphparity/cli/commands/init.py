"""Write a commented graphparity.toml in the current folder."""

import argparse
from importlib.resources import files
from pathlib import Path

from graphparity import config
from graphparity.base.errors import UsageError
from graphparity.base.files import write_text
from graphparity.config.document import CONFIG_NAME, PYPROJECT, has_section


def run(arguments: argparse.Namespace) -> int:
    if Path(CONFIG_NAME).exists():
        raise UsageError(f"{CONFIG_NAME} exists already; edit it, or move it away first")
    if has_section(Path(PYPROJECT)):
        raise UsageError(f"{PYPROJECT} has a [tool.graphparity] table, which this would hide; edit that")
    write_text(CONFIG_NAME, files(config).joinpath("template.toml").read_text(encoding="utf-8"))
    print(f"Wrote {CONFIG_NAME}. Put your models and modes in it, then run:")
    print("  graphparity golden update\n  graphparity gate")
    return 0
