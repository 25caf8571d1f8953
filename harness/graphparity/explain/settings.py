"""The smallest set of settings, among those in which two engines differ, that still fails."""

from collections.abc import Iterator, Sequence

from graphparity.base.case import Case
from graphparity.base.engine import Engine, engine_of
from graphparity.base.errors import UsageError
from graphparity.base.mode import Mode
from graphparity.base.workload import Workload
from graphparity.explain.rerunner import Rerunner


class SettingSearch:
    def __init__(self, rerunner: Rerunner, workload: Workload, ours: Engine, theirs: Engine) -> None:
        self._rerunner, self._workload, self._candidate = rerunner, workload, theirs
        self._ours, self._theirs = ours.switches(), theirs.switches()
        absent = object()
        names = self._theirs | self._ours
        self.differing = [
            name for name in names if self._ours.get(name, absent) != self._theirs.get(name, absent)
        ]
        self._tried: set[tuple[str, ...]] = {(), tuple(self.differing)}

    @classmethod
    def between(cls, case: Case, rerunner: Rerunner, workload: Workload) -> "SettingSearch | None":
        """None unless both sides are one kind of engine, started here."""
        ours, theirs = engine_of(case.reference), engine_of(rerunner.mode)
        if not (ours and theirs and type(ours) is type(theirs)):
            return None
        if ours.compared_settings() is None or theirs.compared_settings() is None:
            return None
        search = cls(rerunner, workload, ours, theirs)
        return search if search.differing else None

    def narrow(self) -> Iterator[list[str]]:
        """Yield ever fewer settings that fail. Halves come first; at last each is left out in turn."""
        needed, pieces = self.differing, 2
        while len(needed) > 1:
            parts = [
                needed[len(needed) * at // pieces : len(needed) * (at + 1) // pieces] for at in range(pieces)
            ]
            rests = [[name for name in needed if name not in part] for part in parts]
            if smaller := next(filter(self._fails, parts + rests), None):
                needed, pieces = smaller, 2
                yield needed
            elif pieces < len(needed):
                pieces = min(2 * pieces, len(needed))
            else:
                return

    def mode_with(self, names: Sequence[str]) -> Mode:
        """The reference, with these settings as the candidate has them."""
        sides = {name: self._theirs if name in names else self._ours for name in self._ours | self._theirs}
        return Mode(
            (self._candidate.switched({name: own[name] for name, own in sides.items() if name in own}),)
        )

    def in_words(self, name: str) -> str:
        return name if name in self._theirs else f"{name} left out"

    def _fails(self, names: Sequence[str]) -> bool:
        """A set with which the engine does not start counts as not failing."""
        if tuple(names) in self._tried:
            return False
        self._tried.add(tuple(names))
        self._rerunner.progress(", ".join(names))
        try:
            return bool(self._rerunner.attempt(self._workload, self.mode_with(names)).findings)
        except UsageError:
            return False
