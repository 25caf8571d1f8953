"""What a hunt tries. A cell is a model and a mode with at most two settings, chosen to cover all pairs."""

import ast
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from graphparity.case import OPTIONS, Case
from graphparity.errors import UsageError, unknown
from graphparity.mode import Mode

# Options of a case, which any mode is crossed with. The long run finds what fires once in hundreds of steps.
CASE_SETTINGS = (
    "adapters=3",
    'dtype="bfloat16"',
    'sampling="temperature=0, repetition_penalty=1.3"',
    "steps=300",
)
_CASE_WEIGHT = 0.15  # they cost several times as much as a mode's own
_EXPLAINED_WEIGHT = 0.3
_FRUITFUL = 1.5  # for each new cause that a setting or a model has had a part in


@dataclass(frozen=True)
class Cell:
    model: str
    mode: str
    settings: tuple[str, ...] = ()  # "part: arguments", or an option of the case

    def case(self, base: Case) -> Case:
        """Raises UsageError if the settings do not go together."""
        parts, options = list(Mode.from_data(self.mode).parts), dict[str, Any]()
        for setting in self.settings:
            name, written = _split(setting)
            for at in (at for at, part in enumerate(parts) if part.name == name):
                parts[at] = parts[at].varied(written.replace("{model}", self.model))
            options |= {} if name else _options(written)
        own = {"model": self.model, "modes": [Mode(tuple(parts))], "reference": base.reference}
        return Case.build(**base.given() | own | options)

    @property
    def pairs(self) -> list[tuple[str, str, str]]:
        return [
            (self.mode, *pair) for pair in combinations((self.model, *(self.settings or ["defaults"])), 2)
        ]

    def __str__(self) -> str:
        return f"{self.model} {self.mode}" + f" [{'; '.join(self.settings)}]" * bool(self.settings)


def _split(setting: str) -> tuple[str, str]:
    name, colon, rest = setting.partition(":")
    return (name.strip(), rest.strip()) if colon and name.strip().isidentifier() else ("", setting)


def _options(written: str) -> dict[str, Any]:
    name, _, value = written.partition("=")
    if (name := name.strip().replace("-", "_")) not in OPTIONS or name in ("model", "modes"):
        raise UsageError(
            f"{unknown('setting', name, OPTIONS)}; a mode's own is written 'generate: use_cache=False'"
        )
    try:
        return {name: ast.literal_eval(value.strip())}
    except (ValueError, SyntaxError):
        return {name: value.strip()}


class Chooser:
    """Visits the models in turn, since a model's cells share its reference."""

    def __init__(
        self, base: Case, models: Sequence[str], modes: Sequence[Mode], added: Sequence[str]
    ) -> None:
        self._draw = random.Random(base.seed)
        self._models = self._draw.sample(list(models), len(models))
        self._tries: Counter[tuple[str, str, str]] = Counter()
        self._fruit: Counter[str] = Counter()
        self._explained: list[set[str]] = []
        self._done: set[Cell] = set()
        self._spent: set[tuple[str, str]] = set()  # models and modes that cannot run together at all
        for setting in added:  # a wrong one is refused before anything runs
            fitting = [mode for mode in modes if _fits(setting, mode)]
            if not fitting:
                raise UsageError(
                    f"the setting {setting!r} is for a mode that is not hunted; add it with --mode"
                )
            Cell(models[0], str(fitting[0]), (setting,)).case(base)
        self._choices = [
            (str(mode), settings)
            for mode in modes
            for settings in _subsets(mode, added)
            if _is_valid(Cell(models[0], str(mode), settings), base)
        ]

    def saw(self, cell: Cell, compared: bool) -> None:
        """A cell that compared nothing may have failed for one setting alone, so its pairs stay wanted."""
        self._done.add(cell)
        self._tries.update(dict.fromkeys(cell.pairs, 4 if compared else 1))
        if not (compared or cell.settings):
            self._spent.add((cell.model, cell.mode))

    def reward(self, cell: Cell, is_general: bool) -> None:
        """Settings that fail on any model would mostly show the same cause again."""
        if is_general and cell.settings:
            self._explained.append(set(cell.settings))
        else:
            self._fruit.update((cell.model, *cell.settings))

    def next_model(self) -> str | None:
        """None once every cell has run."""
        for _ in range(len(self._models)):
            self._models.append(model := self._models.pop(0))
            if self.next_cell(model):
                return model
        return None

    def next_cell(self, model: str) -> Cell | None:
        cells = (Cell(model, *choice) for choice in self._choices if (model, choice[0]) not in self._spent)
        return max((cell for cell in cells if cell not in self._done), key=self._worth, default=None)

    def _worth(self, cell: Cell) -> tuple[bool, float]:
        """A mode's defaults come first, since they show whether it runs at all."""
        own = sum(1 / (1 + self._tries[pair]) ** 2 for pair in cell.pairs)
        weight = min((_CASE_WEIGHT if each in CASE_SETTINGS else 1 for each in cell.settings), default=1)
        weight *= _EXPLAINED_WEIGHT if any(each <= set(cell.settings) for each in self._explained) else 1
        fruit = min(1, sum(self._fruit[each] for each in (cell.model, *cell.settings)))
        return not cell.settings, own * weight * _FRUITFUL**fruit * self._draw.uniform(0.8, 1)


def simpler(cell: Cell) -> Iterator[Cell]:
    """The same cell with fewer settings, the fewest first."""
    for count in range(len(cell.settings)):
        yield from (replace(cell, settings=few) for few in combinations(cell.settings, count))


def _fits(setting: str, mode: Mode) -> bool:
    return _split(setting)[0] in ("", *(part.name for part in mode.parts))


def _subsets(mode: Mode, added: Sequence[str]) -> list[tuple[str, ...]]:
    own = (f"{part.name}: {each}" for part in mode.parts for each in part.hunted)
    every = dict.fromkeys((*own, *(each for each in added if _fits(each, mode)), *CASE_SETTINGS))
    return [chosen for count in range(3) for chosen in combinations(every, count)]


def _is_valid(cell: Cell, base: Case) -> bool:
    try:
        cell.case(base)
    except UsageError:
        return False
    return True
