"""One part of a gate that is split between machines, and what a merge needs to know of the whole."""

from dataclasses import dataclass

from graphparity.base.errors import UsageError

MAX_SHARDS = 10_000


@dataclass(frozen=True)
class Origin:
    """What all shards of one gate have in common."""

    config: str  # a digest of the chosen cases, with --device applied
    goldens: str  # and of their golden files
    skip_unavailable: bool
    version: str
    commit: str | None  # None outside a git repository
    sources: str | None = None  # a digest of the user's source files, committed or not; older files lack it


@dataclass(frozen=True)
class Shard:
    index: int  # from 1
    count: int
    origin: Origin
    cases: dict[str, int]  # each case of the whole gate, in order, with its shard's index
    rows: dict[str, int] | None = None  # how many each of its own cases gave; None until it has finished

    def __post_init__(self) -> None:
        indices = (self.index, *self.cases.values())
        if not all(1 <= index <= self.count <= MAX_SHARDS for index in indices):
            raise UsageError(f"shard {self} is numbered wrongly; write it again with `gate --shard`")

    def cases_of(self, index: int) -> list[str]:
        return [name for name, owner in self.cases.items() if owner == index]

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"
