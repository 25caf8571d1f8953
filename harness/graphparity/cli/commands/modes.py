"""List the modes, with an example of each."""

import argparse

from graphparity import registry
from graphparity.errors import UsageError
from graphparity.mode_spec import part_class


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    print(f"{registry.PLAIN:<10}{'':<9}Plain PyTorch; the default reference.")
    for name in registry.known_parts():
        try:
            part = part_class(name)
        except UsageError as error:
            print(f"{name:<19}{error}")
            continue
        print(f"{name:<9} {part.stage.name.lower():<9}{(part.__doc__ or name).splitlines()[0]}")
        if part.example:
            print(f"{'':<19}  {part.example}")
    print("\nJoin parts of different stages with +, in any order. An engine stands alone.")
    return 0
