"""The commands that check no model."""

import argparse
from collections.abc import Callable
from pathlib import Path

from graphparity.base import registry
from graphparity.base.words import printable
from graphparity.case import Case
from graphparity.cli.flags import command
from graphparity.errors import UsageError, first_line
from graphparity.mode import part_class
from graphparity.workers.worker import Worker

_examine: Callable[[str], list[tuple[str, bool, str]]] = registry.DOCTOR

_save: Callable[[str, Path, bool], str] = registry.MINI_SAVER


def _doctor_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default=Case.device, metavar="D", help="default: %(default)s")


@command("doctor", _doctor_flags)
def run_doctor_command(arguments: argparse.Namespace) -> int:
    """Show what this machine can run, and why not."""
    with Worker("the doctor", timeout=Case.timeout, device=arguments.device) as worker:
        rows = worker.call(_examine, arguments.device)
    width = max(len(name) for name, _, _ in rows)
    for name, present, detail in rows:
        print(printable(f"{'yes' if present else 'NO':<4}{name:<{width}}  {detail}".rstrip()))
    return 0


@command("modes")
def run_modes_command(arguments: argparse.Namespace) -> int:
    """List the modes, with an example of each."""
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


def _mini_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder; only its config is read")
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="a new or empty folder"
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")


@command("mini", _mini_flags)
def run_mini_command(arguments: argparse.Namespace) -> int:
    """Save a miniature of a model's architecture, as a checkpoint that an engine can load."""
    folder: Path = arguments.output
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not an empty folder, and nothing is overwritten; name a new one")
    with Worker("the miniature", timeout=Case.timeout, device=Case.device) as worker:
        made = worker.call(_save, arguments.model, folder.absolute(), arguments.trust_remote_code)
    print(printable(f"Wrote {folder}: {made}."))
    return 0
