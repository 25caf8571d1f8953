"""Show what this machine can run, and why not."""

import argparse
from collections.abc import Callable

from graphparity.base import registry
from graphparity.base.case import Case
from graphparity.base.text import printable
from graphparity.workers.worker import Worker

_examine: Callable[[str], list[tuple[str, bool, str]]] = registry.DOCTOR


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default=Case.device, metavar="D", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    with Worker("the doctor", timeout=Case.timeout, device=arguments.device) as worker:
        rows = worker.call(_examine, arguments.device)
    width = max(len(name) for name, _, _ in rows)
    for name, present, detail in rows:
        print(printable(f"{'yes' if present else 'NO':<4}{name:<{width}}  {detail}".rstrip()))
    return 0
