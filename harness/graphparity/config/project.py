"""The whole config, validated before anything runs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from graphparity.base.dotted import is_reference, resolve
from graphparity.base.schema import fields_to_data
from graphparity.case import Case
from graphparity.config.document import CONFIG_NAME, ConfigValue, find_config, read_document
from graphparity.config.matrix import SHARED_KEYS, Entry, KnownFailure, environment, expand
from graphparity.environment import Variables, without_secrets
from graphparity.errors import CouldNotRun, UsageError, unknown
from graphparity.golden.target import DEFAULT_FOLDER, file_name, orphans
from graphparity.ops.api import OpCase, OpOptions, function_mode, read_options
from graphparity.results.check import OpenCheck
from graphparity.workers.worker import Worker

T = TypeVar("T")

_NAMED = ("reference", "candidate", "inputs")
_OPTIONS = tuple(field.name for field in fields(OpOptions))
_KEYS = (*_NAMED, "kwargs", *_OPTIONS, "env", "timeout", "golden", "known_failure")
_SAVED = ".safetensors"


@dataclass(frozen=True)
class OpEntry:
    name: str
    reference: str
    candidate: str  # a function, or a mode
    inputs: str  # a tuple or a strategy, a function that returns one, or a file of saved inputs
    kwargs: dict[str, Any]
    options: OpOptions
    env: Variables
    timeout: float
    golden: bool
    known: KnownFailure | None

    @property
    def group(self) -> str:
        return self.name

    def on_device(self, device: str) -> "OpEntry":
        return replace(self, options=replace(self.options, device=device))

    def call(self, function: Callable[[OpCase], T]) -> T | OpenCheck:
        """Call `function` on this op's case in a fresh worker. If that fails, return an unverified check."""
        # A forked worker cannot see a GPU, and with no device named, a Triton kernel runs on one if it can.
        device = self.options.device or "any"
        try:
            with Worker(self.name, timeout=self.timeout, device=device, env=self.env) as worker:
                return worker.call(_call_with_case, self, function)
        except CouldNotRun as failure:
            return self.blank().not_run(failure)

    def blank(self) -> OpenCheck:
        mode = self.candidate.rpartition(":")[2] if is_reference(self.candidate) else self.candidate
        return OpenCheck(self.name, mode, "")

    def to_data(self) -> dict[str, Any]:
        return fields_to_data(self) | {"env": without_secrets(self.env)}


def _call_with_case(entry: OpEntry, function: Callable[[OpCase], T]) -> T:
    candidate = resolve(entry.candidate) if is_reference(entry.candidate) else entry.candidate
    inputs = entry.inputs if entry.inputs.endswith(_SAVED) else resolve(entry.inputs)
    inputs = inputs() if callable(inputs) else inputs
    case = OpCase.build(resolve(entry.reference), candidate, inputs, entry.kwargs, **asdict(entry.options))
    return function(case)


def read_op(setting: ConfigValue) -> OpEntry:
    table = setting.table(_KEYS)
    if missing := [key for key in _NAMED if key not in table]:
        raise setting.error(f'this op has no {missing[0]}; add one, such as {missing[0]} = "package:name"')
    reference, candidate, inputs = (table[key].read(str) for key in _NAMED)
    for key, is_good in (
        ("reference", is_reference(reference)),
        ("inputs", is_reference(inputs) or inputs.endswith(_SAVED)),
    ):
        if not is_good:
            raise table[key].error(f"{key} is written as package.module:name, not {table[key].value!r}")
    if not is_reference(candidate):
        with table["candidate"].blamed():
            candidate = str(function_mode(candidate))
    options = {key: table[key].value for key in _OPTIONS if key in table}
    for key, value in options.items():
        with table[key].blamed():
            read_options({key: value})
    timeout = table["timeout"].read(float) if "timeout" in table else Case.timeout
    if not 0 < timeout < float("inf"):
        raise table["timeout"].error(f"timeout must be a number of seconds above 0, not {timeout}")
    name = options["name"] = options.get("name", "").strip() or reference.partition(":")[2]
    return OpEntry(
        name,
        reference,
        candidate,
        inputs,
        table["kwargs"].read(dict[str, Any]) if "kwargs" in table else {},
        read_options(options),
        environment(table.get("env")),
        timeout,
        table["golden"].read(bool) if "golden" in table else False,
        table["known_failure"].read(KnownFailure) if "known_failure" in table else None,
    )


@dataclass(frozen=True)
class Project:
    root: Path  # the config's folder; every path in the config is relative to it
    golden_dir: Path
    keeps_goldens: bool  # it names a golden folder, or has one
    entries: tuple[Entry | OpEntry, ...]
    config: Path

    def files(self) -> list[Path]:
        """The config, and the files that it names."""
        named = [
            *(each.case.prompt_file if isinstance(each, Entry) else each.inputs for each in self.entries),
            *(each.case.model for each in self.entries if isinstance(each, Entry)),
            *(self.golden_dir / file_name(each.name) for each in self.entries if each.golden),
        ]
        return [self.config, *(self.root / name for name in named if name)]

    def select(self, names: Sequence[str]) -> list[Entry | OpEntry]:
        """The entries with these names, or from tables with these names. No name means all."""
        known = dict.fromkeys(name for entry in self.entries for name in (entry.group, entry.name))
        for name in names:
            if name not in known:
                raise unknown("case", name, known)
        return [entry for entry in self.entries if not names or entry.name in names or entry.group in names]

    def orphans(self) -> list[Path]:
        """Golden files that belong to no case in the whole config, whichever cases are being run."""
        found = orphans(self.root / self.golden_dir, (entry.name for entry in self.entries if entry.golden))
        return [self.golden_dir / path.name for path in found]

    def with_cache(self, cache: bool) -> "Project":
        entries = (
            replace(each, case=replace(each.case, cache=cache)) if isinstance(each, Entry) else each
            for each in self.entries
        )
        return replace(self, entries=tuple(entries))

    def on_device(self, device: str) -> "Project":
        return replace(self, entries=tuple(entry.on_device(device) for entry in self.entries))


def read_project(path: str | Path | None = None) -> Project:
    if path is None:
        if (found := find_config(Path.cwd())) is None:
            raise UsageError(
                f"found no {CONFIG_NAME}, and no [tool.graphparity] in pyproject.toml; run `graphparity init`"
            )
        path = os.path.relpath(found)
    top = read_document(Path(path)).table(("golden_dir", "defaults", "case", "op"))
    defaults = top["defaults"].table(SHARED_KEYS) if "defaults" in top else {}
    entries: dict[str, Entry | OpEntry] = {}
    for table in (table for key in ("case", "op") if key in top for table in top[key].tables()):
        for entry in [read_op(table)] if table.name == "op" else expand(table, defaults):
            # Some file systems do not tell upper case from lower.
            if entries.setdefault(file_name(entry.name).lower(), entry) is not entry:
                raise table.error(f"two cases are called {entry.name!r}; give each a name of its own")
    root = Path(path).parent.resolve()
    folder = Path(top["golden_dir"].read(str) if "golden_dir" in top else DEFAULT_FOLDER)
    if "golden_dir" in top and ("\0" in str(folder) or os.path.isfile(root / folder)):  # noqa: PTH113 - Path raises on a long name
        raise top["golden_dir"].error(f"golden_dir must name a folder, not {str(folder)!r}")
    keeps_goldens = "golden_dir" in top or (root / folder).is_dir()
    return Project(root, folder, keeps_goldens, tuple(entries.values()), Path(path).resolve())
