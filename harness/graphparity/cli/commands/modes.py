"""List the modes, with an example of each."""

import argparse

from graphparity.base import registry
from graphparity.base.errors import UsageError, first_line
from graphparity.base.part_spec import part_class
from graphparity.base.text import printable


def run(arguments: argparse.Namespace) -> int:
    print(f"{registry.PLAIN:<10}{'':<9}Plain PyTorch; the default reference.")
    for name in registry.known_parts():
        try:
            lines = _describe(name)
        except UsageError as error:
            lines = [f"{name:<19}{error}"]
        except Exception as error:  # one broken package must not hide the other modes
            lines = [f"{name:<19}it cannot be loaded: {first_line(error)}"]
        print(*map(printable, lines), sep="\n")
    print("\nJoin parts of different stages with +, in any order. An engine stands alone.")
    return 0


def _describe(name: str) -> list[str]:
    part = part_class(name)
    summary = f"{name:<9} {part.stage.name.lower():<9}{(part.__doc__ or name).strip().splitlines()[0]}"
    return [summary, f"{'':<19}  {part.example}"] if part.example else [summary]
