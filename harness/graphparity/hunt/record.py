"""What a hunt has seen. Each event is a line of its journal, so that a killed hunt goes on where it was."""

import json
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphparity.base.files import read_text
from graphparity.base.schema import digest_of, from_data, to_data
from graphparity.errors import UsageError
from graphparity.hunt.cells import Cell
from graphparity.hunt.screen import CellOutcome, Sighting

JOURNAL = "journal.jsonl"


@dataclass(frozen=True)
class Cause:
    """What several wrong cells have in common. Two bugs may share one, and one bug may have two."""

    mode: str
    settings: tuple[str, ...]  # those that are needed, without their values
    trigger: str
    models: str  # "any model", or a family

    @property
    def name(self) -> str:
        return digest_of(to_data(self))[:8]

    def __str__(self) -> str:
        settings = f" with {' and '.join(self.settings)}" * bool(self.settings)
        return f"{self.mode}{settings}, on {self.trigger}, in {self.models}"


@dataclass(frozen=True)
class Catch:
    """A cause that a full check on a new seed has confirmed, or that is listed as known."""

    cause: Cause
    cell: Cell
    is_known: bool = False
    smallest: str = ""  # the trigger, once shrunk
    rerun: str = ""
    script: str = ""  # what the plain script printed, if it showed the fault


@dataclass(frozen=True)
class _Line:
    cell: Cell
    sighting: Sighting | None = None
    cause: Cause | None = None  # the cell shows it
    catch: Catch | None = None


@dataclass
class Record:
    folder: Path
    sightings: dict[Cell, Sighting] = field(default_factory=dict)
    members: dict[Cause, list[Cell]] = field(default_factory=dict)
    catches: dict[Cause, Catch] = field(default_factory=dict)
    lock: threading.RLock = field(default_factory=threading.RLock)

    def resume(self, setup: dict[str, Any]) -> None:
        """`setup` is all that a cell's outcome depends on. A journal of another is not gone on with."""
        heading = json.dumps(to_data(setup), sort_keys=True)
        lines = read_text(self.folder / JOURNAL).splitlines() if (self.folder / JOURNAL).exists() else []
        if lines and lines[0] != heading:
            raise UsageError(f"{self.folder} holds a hunt with other options or versions; give another --out")
        for line in lines[1:]:
            with suppress(ValueError):  # a kill may have cut it short
                self._take(from_data(_Line, json.loads(line), JOURNAL))
        self._write("" if lines else heading)

    def add(self, cell: Cell, **news: Any) -> None:
        with self.lock:
            self._take(line := _Line(cell, **news))
            self._write(json.dumps(to_data(line)))

    def _write(self, text: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / JOURNAL).open("a", encoding="utf-8") as file:
            file.write(f"{text}\n")

    def _take(self, line: _Line) -> None:
        if line.sighting:
            self.sightings[line.cell] = line.sighting
        if line.cause and line.cell not in self.members.setdefault(line.cause, []):
            self.members[line.cause].append(line.cell)
        if line.catch:
            self.catches[line.catch.cause] = line.catch

    @property
    def counts(self) -> dict[str, int]:
        seen = Counter(each.outcome for each in self.sightings.values())
        return {str(outcome): seen[outcome] for outcome in CellOutcome if seen[outcome]}

    def models_of(self, cause: Cause) -> list[str]:
        caught = [self.catches[cause].cell] if cause in self.catches else []
        return sorted({cell.model for cell in (*caught, *self.members.get(cause, ()))})

    def to_data(self) -> dict[str, Any]:
        findings = [
            {"name": cause.name, **to_data(catch), "models": self.models_of(cause)}
            for cause, catch in self.catches.items()
        ]
        cells = [to_data(cell) | to_data(sighting) for cell, sighting in self.sightings.items()]
        return {"schema": 1, "counts": self.counts, "findings": findings, "cells": cells}
