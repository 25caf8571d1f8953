"""The whole config, validated before anything runs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphparity.base.errors import UsageError, unknown
from graphparity.config.document import CONFIG_NAME, find_config, read_document
from graphparity.config.matrix import SHARED_KEYS, Entry, expand
from graphparity.config.op_entry import OpEntry, read_op
from graphparity.golden.file import DEFAULT_FOLDER, file_name, orphans


@dataclass(frozen=True)
class Project:
    root: Path  # the config's folder; every path in the config is relative to it
    golden_dir: Path
    keeps_goldens: bool  # it names a golden folder, or has one
    entries: tuple[Entry | OpEntry, ...]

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
    return Project(root, folder, "golden_dir" in top or (root / folder).is_dir(), tuple(entries.values()))
