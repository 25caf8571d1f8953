"""The flags of the commands that read their cases from the config."""

import argparse
import shlex
from typing import Any

from graphparity.cli.case_flags import add_cache_flag
from graphparity.cli.outputs import add_quiet
from graphparity.config.matrix import Entry
from graphparity.config.op_entry import OpEntry
from graphparity.config.project import Project, read_project
from graphparity.golden.file import file_name
from graphparity.golden.model import ModelTarget
from graphparity.golden.target import Target
from graphparity.ops.golden import OpTarget


def add_project_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("names", nargs="*", metavar="NAME", help="only these cases (default: all)")
    flag("--config", metavar="FILE", help="default: the nearest graphparity.toml or pyproject.toml")
    flag("--device", metavar="D", help="run every case on this device")
    add_cache_flag(parser)
    add_quiet(parser)


def project_from(arguments: argparse.Namespace) -> Project:
    project = read_project(arguments.config)
    project = project if arguments.cache is None else project.with_cache(arguments.cache)
    return project.on_device(arguments.device) if arguments.device else project


def golden_target(project: Project, entry: Entry | OpEntry, arguments: argparse.Namespace) -> Target[Any]:
    """The golden-file target of a config entry. Known failures are left to their live checks."""
    given = {"--config": arguments.config, "--device": arguments.device}
    flags = [word for flag, value in given.items() if value for word in (flag, value)]
    words = shlex.join([*flags, *["--"] * entry.name.startswith("-"), entry.name])
    path = project.golden_dir / file_name(entry.name)
    commands = f"graphparity golden check {words}", f"graphparity golden update {words}"
    if isinstance(entry, OpEntry):
        return OpTarget(entry.name, path, *commands, entry, reference_only=entry.known is not None)
    modes = tuple(mode for mode in entry.case.modes if str(mode) not in entry.known)
    return ModelTarget(entry.name, path, *commands, entry.case, modes)


def orphan_notes(project: Project) -> list[str]:
    return [
        f"orphan: {path} belongs to no case; `graphparity golden update --prune` removes it"
        for path in project.orphans()
    ]
