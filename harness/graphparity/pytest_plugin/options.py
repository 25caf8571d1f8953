"""The plugin's command-line options and ini keys. An option overrides its key."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import pytest

MARKER_HELP = (
    "parity(models=, cases=, modes=, dtypes=, **options): run the test for each combination; "
    "the `parity` fixture checks it"
)

_MODE = "check this mode in place of the markers' own; may repeat"
_DEVICE = "run on this device in place of the markers' own"
_NO_SKIP = "fail, rather than skip, a check that lacks a device or a package"
_UPGRADE = "as --parity-update, and give an earlier release's files today's rule"
_JSON = "write every check here"


@dataclass(frozen=True)
class PluginSettings:
    modes: tuple[str, ...]
    device: str | None
    no_skip: bool
    golden_dir: Path
    update: bool
    force: bool
    upgrade: bool


def declare(parser: pytest.Parser) -> None:
    option = parser.getgroup("graphparity").addoption
    option("--parity-mode", action="append", metavar="SPEC", help=_MODE)
    option("--parity-device", metavar="D", help=_DEVICE)
    option("--parity-no-skip", action="store_true", help=_NO_SKIP)
    option("--parity-json", metavar="FILE", help=_JSON)
    option("--parity-update", action="store_true", help="let parity.golden() write its files")
    option("--parity-force", action="store_true", help="with --parity-update: even if a mode does not pass")
    option("--parity-upgrade", action="store_true", help=_UPGRADE)
    parser.addini("parity_mode", "modes to check in place of the markers' own, one a line", type="linelist")
    parser.addini("parity_device", _DEVICE)
    parser.addini("parity_no_skip", _NO_SKIP, type="bool", default=False)
    parser.addini("parity_json", _JSON)
    # A folder of their own, so that `graphparity golden update --prune` never takes them for orphans.
    parser.addini("parity_golden_dir", "where parity.golden() keeps its files", default="golden/pytest")


def read_settings(config: pytest.Config) -> PluginSettings:
    return PluginSettings(
        modes=tuple(config.getoption("parity_mode") or config.getini("parity_mode")),
        device=config.getoption("parity_device") or config.getini("parity_device") or None,
        no_skip=config.getoption("parity_no_skip") or config.getini("parity_no_skip"),
        golden_dir=config.rootpath / config.getini("parity_golden_dir"),
        update=config.getoption("parity_update") or config.getoption("parity_upgrade"),
        force=config.getoption("parity_force"),
        upgrade=config.getoption("parity_upgrade"),
    )


def json_path(config: pytest.Config) -> Path | None:
    if given := config.getoption("parity_json"):
        return config.invocation_params.dir / str(given)
    return config.rootpath / str(name) if (name := config.getini("parity_json")) else None
