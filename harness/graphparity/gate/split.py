"""Deals cases to shards, merges their files, and compares results. What no shard vouches for fails."""

import hashlib
import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphparity.base import __version__
from graphparity.base.dotted import git, project_sources, read_source
from graphparity.base.precisions import FULL_PRECISION
from graphparity.base.schema import from_data, to_data
from graphparity.base.words import first_few, printable
from graphparity.config.project import OpEntry, Project
from graphparity.errors import UsageError
from graphparity.flow.own_code import named_sources
from graphparity.gate.rows import GateResult, GateRow, Origin, Shard, Status
from graphparity.gate.task import Task
from graphparity.results.check import Check, unverified
from graphparity.stats.constants import KNOWN_GROWTH
from graphparity.store.results import read_with_fields

_DIGEST_LENGTH = 16
_SHOWN_CASES = 10

# A passing check is worth a line when its error has doubled and takes this share of its limit.
_NOTABLE_MARGIN = 0.5
_VERSIONS = ("torch", "transformers", "hardware")


def plan_shard(
    project: Project, index: int, count: int, tasks: Sequence[Task], skip_unavailable: bool
) -> Shard:
    """Plan shard `index` of `count`. The current directory must be the project's folder."""
    config = [(to_data(task.entry), task.target is not None) for task in tasks]
    goldens = [_digest((task.golden_bytes() or b"").replace(b"\r\n", b"\n")) for task in tasks]
    texts = (
        json.dumps(data, sort_keys=True, default=str)
        for data in (config, goldens, _digests(named_sources(config)))
    )
    of_config, of_goldens, of_sources = (_digest(text.encode()) for text in texts)
    origin = Origin(
        of_config, of_goldens, skip_unavailable, __version__, _commit(), of_sources, _checkout(project)
    )
    return Shard(index, count, origin, _deal(tasks, count))


def _commit() -> str | None:
    return (git("rev-parse", "HEAD") or "").strip() or None


def _checkout(project: Project) -> str:
    named = (file for file in project.files() if file.is_relative_to(project.root) and file.suffix != ".gguf")
    return _digest(json.dumps(_digests({*project_sources(), *named})).encode())


def _staleness(origin: Origin, project: Project) -> str | None:
    with chdir(project.root):
        if origin.commit and (commit := _commit()) and commit != origin.commit:
            return f"they ran at commit {origin.commit[:10]}, and this checkout is at {commit[:10]}"
        if origin.checkout and origin.checkout != _checkout(project):
            return "the sources, the config or the files that it names have changed since they ran"
    return None


def _deal(tasks: Sequence[Task], count: int) -> dict[str, int]:
    """Give each task, heaviest first, to the lightest shard. Round-robin would put all twins in one."""
    loads, owners = [(0, index) for index in range(1, count + 1)], {}
    for task in sorted(tasks, key=_runs, reverse=True):
        load, owners[task.name] = loads[0]
        heapq.heapreplace(loads, (load + _runs(task), owners[task.name]))
    return {task.name: owners[task.name] for task in tasks}


def _runs(task: Task) -> int:
    passes = 1 + (task.target is not None)
    if isinstance(task.entry, OpEntry):
        return passes
    case = task.entry.case
    return (1 + len(case.modes)) * (passes + (case.twin and case.dtype != FULL_PRECISION))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def _digests(files: Iterable[Path]) -> list[tuple[str, str]]:
    """By name, and without their folders, which differ between machines."""
    return sorted({(file.name, _digest(code)) for file in files if (code := read_source(file)) is not None})


@dataclass(frozen=True)
class _File:
    path: str
    shard: Shard
    rows: list[GateRow]
    notes: tuple[str, ...]

    @property
    def is_whole(self) -> bool:
        counts = Counter(row.name for row in self.rows)
        return dict(counts) == self.shard.rows and set(counts) == set(self.shard.cases_of(self.shard.index))


def merge_shards(paths: Sequence[str], project: Project | None = None) -> GateResult:
    """The shards must be of today's `project`, where there is one to hold them to."""
    files: dict[int, _File] = {}
    for file in map(_read, paths):
        for other in files.values():
            _require_same_gate(other, file)
        if (twin := files.setdefault(file.shard.index, file)) is not file:
            raise UsageError(f"{twin.path} and {file.path} are both shard {file.shard}; give each shard once")
    whole = next(iter(files.values())).shard
    by_case, gaps = defaultdict(list), []
    notes: list[str] = []
    for index in range(1, whole.count + 1):
        if (found := files.get(index)) is None:
            gaps.append(_gap(whole, index, "its result was not given"))
            continue
        if not found.is_whole:
            gaps.append(_gap(whole, index, f"{found.path} was cut short"))
        notes += found.notes
        for row in found.rows:
            by_case[row.name].append(row)
    if project and (cause := _staleness(whole.origin, project)):
        check = unverified("every shard", f"{cause}; run the shards again")
        gaps.append(GateRow("the gate", check, Status.STALE))
    rows = [row for name in whole.cases for row in by_case[name]]
    return GateResult((*rows, *gaps), tuple(dict.fromkeys(notes)))


def _read(path: str) -> _File:
    data, rows = read_stored(path)
    if data.get("shard") is None:
        raise UsageError(f"{path} is not a shard; give the files that `gate --shard I/N --json FILE` wrote")
    for number, fields in enumerate(data["checks"]):  # guessing could turn an unexpected pass into a pass
        from_data(Status, fields.get("status"), f"{path}.checks[{number}].status")
    shard = from_data(Shard, data["shard"], f"{path}.shard", ignore_unknown=True)
    return _File(path, shard, rows, from_data(tuple[str, ...], data.get("notes", ()), f"{path}.notes"))


def _require_same_gate(first: _File, second: _File) -> None:
    one, other = first.shard, second.shard
    ours, theirs = one.origin, other.origin
    differences = {
        f"they are shards {one} and {other}": one.count != other.count,
        f"graphparity {ours.version} wrote one, and {theirs.version} the other": ours.version
        != theirs.version,
        "they chose different cases": one.cases.keys() != other.cases.keys(),
        "their configs or their --device differ": ours.config != theirs.config or one.cases != other.cases,
        "their golden files differ": ours.goldens != theirs.goldens,
        "only one had --skip-unavailable": ours.skip_unavailable != theirs.skip_unavailable,
        "they ran at different commits": bool(ours.commit and theirs.commit and ours.commit != theirs.commit),
        "they ran on different source files, so one is stale": ours.sources != theirs.sources,
    }
    if cause := next((text for text, differs in differences.items() if differs), None):
        raise UsageError(f"{first.path} and {second.path} are not of one gate: {cause}; run the shards alike")


def _gap(whole: Shard, index: int, cause: str) -> GateRow:
    cases, label = whole.cases_of(index), f"{index}/{whole.count}"
    reasons = (
        f"{cause}; run `graphparity gate --shard {label} --json FILE`, and merge again",
        f"its cases: {first_few(cases, _SHOWN_CASES) or 'none'}",
    )
    return GateRow("the gate", unverified(f"shard {label}", *reasons), Status.MISSING)


def read_stored(path: str | Path) -> tuple[dict[str, Any], list[GateRow]]:
    """The file's fields and its rows. A result that is not the gate's has rows with no case name."""
    result, data = read_with_fields(path)
    return data, [_row(check, fields) for check, fields in zip(result.checks, data["checks"], strict=True)]


def _row(check: Check, fields: dict[str, Any]) -> GateRow:
    status = Status(fields["status"] if fields.get("status") in list(Status) else check.verdict.value)
    name = str(fields.get("name", "")) if "status" in fields else ""
    excess = given if isinstance(given := fields.get("known_excess"), int | float) else 0
    return GateRow(name, check, status, fields.get("golden") is True, str(fields.get("remark", "")), excess)


def held_to_earlier(earlier: Sequence[GateRow], row: GateRow) -> GateRow:
    """A known mismatch whose error has grown far is another failure."""
    was = next((was for was in earlier if (was.name, was.title) == (row.name, row.title)), None)
    if row.status is not Status.KNOWN or was is None or was.status not in (Status.KNOWN, Status.DEVIANT):
        return row
    if 0 < KNOWN_GROWTH * (old := was.known_excess or was.check.largest_excess) < row.known_excess:
        fix = f"if that is known, give it a max_error above {row.check.largest_error:.3g}"
        remark = (
            f"not the known failure ({row.remark}): its error grew {row.known_excess / old:.3g} times; {fix}"
        )
        # So that a retry fails too.
        return replace(row, status=Status.DEVIANT, remark=remark, known_excess=old)
    return row


def changes_since(earlier: Sequence[GateRow], rows: Sequence[GateRow]) -> list[str]:
    before = {(row.name, row.title): row for row in earlier}
    lines, surroundings, seen = [], [], set()
    for row in rows:
        key = (row.name, row.title) if (row.name, row.title) in before else ("", row.title)
        if (was := before.get(key)) is None:
            lines.append(f"{_label(row)}: new, {row.status}")
            continue
        seen.add(key)
        lines += [f"{_label(row)}: {change}" for change in _differences(was, row)]
        for name in dict.fromkeys((row.check.engine, *_VERSIONS)):
            old, new = was.check.provenance.get(name), row.check.provenance.get(name)
            if old and new and old != new:
                surroundings.append(f"{name} was {old}, and is {new}")
    lines += [
        f"{_label(row)}: no longer run; it was {row.status}" for key, row in before.items() if key not in seen
    ]
    return [printable(line) for line in (*dict.fromkeys(surroundings), *lines)]


def _differences(was: GateRow, row: GateRow) -> list[str]:
    if was.status is not row.status:
        return [f"was {was.status}, and is {row.status}"]
    old, new = was.check.tally.margin, row.check.tally.margin
    if row.check.ok and new >= max(2 * old, _NOTABLE_MARGIN):
        return [f"its worst error grew from {old:.0%} to {new:.0%} of its limit"]
    return []


def _label(row: GateRow) -> str:
    return f"{row.name}: {row.title}" if row.name else row.title
