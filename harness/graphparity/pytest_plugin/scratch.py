"""A private folder that xdist's workers share, and that ends with the run."""

from __future__ import annotations

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

_KEY = "graphparity_scratch"


class Scratch:
    def __init__(self, config: pytest.Config) -> None:
        self._handed: str | None = getattr(config, "workerinput", {}).get(_KEY)
        self._made: str | None = None

    @property
    def folder(self) -> Path | None:
        """The shared folder. None without xdist, and for a worker on another machine."""
        return Path(self._handed) if self._handed and Path(self._handed).is_dir() else None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        with suppress(OSError):  # a full disk must not stop a run that may not even use the plugin
            self._made = self._made or tempfile.mkdtemp(prefix="graphparity-")
        node.workerinput[_KEY] = self._made

    def pytest_unconfigure(self) -> None:
        if self._made:
            shutil.rmtree(self._made, ignore_errors=True)
