"""Whether a side may run code of the user's. No key can cover all that it reads, so nothing is kept."""

import os
import re
import sys
from importlib.machinery import PathFinder
from importlib.metadata import distributions
from pathlib import Path

from graphparity.base.dotted import is_installed, is_reference, loaded_files, project_sources, sources_under
from graphparity.base.registry import SEEDED_PREFIXES
from graphparity.case import Case
from graphparity.mode import Mode
from graphparity.outside import PACKAGES
from graphparity.workers.launch import import_path

_PACKAGE_OF_REFERENCE = re.compile(r"(?<![\w.])(\w+)[\w.]*+:[^\W\d]")
_QUOTED = re.compile(r'"([^"]*)"')
_OTHER_BACKEND = re.compile(r'backend"?[=:] ?"(?!inductor")')


def names_own_code(case: Case, mode: Mode) -> bool:
    """A patch, a back end, a factory or a third party's part; or a plugin that torch loads by itself."""
    names = (case.model, *_QUOTED.findall(str(mode)))
    return (
        case.trust_remote_code
        or any(is_reference(name) and not name.startswith(SEEDED_PREFIXES) for name in names)
        or any(type(part).__module__.partition(".")[0] not in PACKAGES for part in mode.parts)
        or bool(_OTHER_BACKEND.search(str(mode)))
        or any(
            each.entry_points.select(group="torch.backends")
            for each in distributions(path=import_path(case.env))
        )
    )


def named_sources(config: object) -> set[Path]:
    """The project's source files, and those of the packages that this config or case names."""
    files = set(project_sources())
    for name in set(_PACKAGE_OF_REFERENCE.findall(str(config))):
        if spec := PathFinder.find_spec(name, import_path()):
            for place in spec.submodule_search_locations or [str(spec.origin)]:
                files.update(() if is_installed(place) else sources_under(Path(place)))
    return files


def has_loaded_own_code() -> bool:
    """Whether this worker has imported a file that is neither installed nor ours, such as a sitecustomize."""
    ours = tuple(f"{Path(sys.modules[name].__path__[0])}/" for name in PACKAGES)
    files = (file for file in loaded_files() if os.path.isabs(file))  # noqa: PTH117 - thousands are asked
    return any(not (is_installed(file) or file.startswith(ours)) for file in files)


def may_keep_reference(case: Case) -> bool:
    """A reference with parts may be an engine, whose weights and code lie elsewhere."""
    if case.cache is not None:
        return case.cache
    return not (case.reference.parts or names_own_code(case, case.reference))
