"""The commands that check no model."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from graphparity.base import registry
from graphparity.base.words import printable
from graphparity.case import Case
from graphparity.cli.flags import add_case_flags, case_from, command
from graphparity.cli.outputs import add_quiet
from graphparity.cli.progress import show_progress
from graphparity.cli.self_check import check_self, self_check_lines
from graphparity.errors import CouldNotRun, UsageError, first_line
from graphparity.flow.baseline import without_chats
from graphparity.mode import part_class
from graphparity.reports.terminal import table_lines
from graphparity.results.check import Verdict
from graphparity.workers.worker import Worker, worker_for

_examine: Callable[[str], list[tuple[str, bool, str]]] = registry.DOCTOR
_plan: Callable[[Case, int | None, float | None], tuple[list[tuple[str, ...]], list[str]]] = registry.PLANNER
_MOST = 2**16
_save: Callable[[str, Path, bool], str] = registry.MINI_SAVER


def _doctor_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="also test graphparity's own limits on this device")
    add_quiet(parser)


@command("doctor", _doctor_flags)
def run_doctor_command(arguments: argparse.Namespace) -> int:
    """Show what this machine can run, and whether a verdict on a device can be trusted."""
    device = arguments.device or Case.device
    with Worker("the doctor", timeout=Case.timeout, device=device) as worker:
        rows = worker.call(_examine, device)
    width = max(len(name) for name, _, _ in rows)
    for name, present, detail in rows:
        print(printable(f"{'yes' if present else 'NO':<4}{name:<{width}}  {detail}".rstrip()), flush=True)
    if not arguments.device:
        return 0
    present_here = {name for name, present, _ in rows if present}
    if not (mode := next((x for x in registry.SELF_CHECKED if f"{x} on {device}" in present_here), None)):
        raise CouldNotRun(f"nothing can run on {device}, so its limits were not tested")
    with show_progress(arguments.quiet) as progress:
        audits = check_self(device, mode, progress)
    print("", *map(printable, self_check_lines(audits)), sep="\n")
    return Verdict.worst(audit.verdict for audit in audits).exit_code


def _plan_flags(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser, without=("sampling",))
    flag = parser.add_argument_group("another machine").add_argument
    flag("--device-memory", type=float, metavar="GIB", help="plan for devices with this much memory each")
    flag("--devices", type=int, metavar="N", help="and for this many of them (default: 1)")


@command("plan", _plan_flags)
def run_plan_command(arguments: argparse.Namespace) -> int:
    """Show each side's memory and passes, from the model's config alone."""
    case, memory, count = without_chats(case_from(arguments)), arguments.device_memory, arguments.devices
    if (memory is not None and not 0 < memory < _MOST) or (
        count is not None and not (memory and 0 < count < _MOST)
    ):
        raise UsageError("give --device-memory a number of GiB above 0, and --devices a count beside it")
    with worker_for(case if memory is None else replace(case, device=Case.device), "the planner") as worker:
        rows, refusals = worker.call(_plan, case, count, memory)
    lines = [f"PLAN  {case.model}  {case.dtype}", *table_lines(rows), *(f"  {each}" for each in refusals)]
    print(*map(printable, lines), "These are estimates, without activations. Nothing was run.", sep="\n")
    return Verdict.UNVERIFIED.exit_code if refusals else 0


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
    parser.add_argument(
        "model", metavar="MODEL", help="a hub id or a folder, of which only the config is read; or tiny:ARCH"
    )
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
