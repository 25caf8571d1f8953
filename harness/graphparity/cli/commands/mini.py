"""Save a miniature of a model's architecture, as a checkpoint that an engine can load."""

import argparse
from collections.abc import Callable
from pathlib import Path

from graphparity.base import registry
from graphparity.base.case import Case
from graphparity.base.errors import UsageError
from graphparity.base.text import printable
from graphparity.workers.worker import Worker

_save: Callable[[str, Path, bool], str] = registry.MINI_SAVER


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder; only its config is read")
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="a new or empty folder"
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")


def run(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.output
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not an empty folder, and nothing is overwritten; name a new one")
    with Worker("the miniature", timeout=Case.timeout, device=Case.device) as worker:
        made = worker.call(_save, arguments.model, folder.absolute(), arguments.trust_remote_code)
    print(printable(f"Wrote {folder}: {made}."))
    return 0
