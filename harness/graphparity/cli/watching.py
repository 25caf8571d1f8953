"""`--watch`: check again after each edit. The fork server keeps its imports, and the baseline is kept."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from graphparity.base.files import stamp_of
from graphparity.base.words import first_few, printable
from graphparity.errors import UsageError
from graphparity.flow.own_code import named_sources

_POLL_SECONDS = 0.1
_POLLS_A_LISTING = 20  # listing a large repository costs more than looking at its files
_SHOWN_FILES = 3


def watch(naming: object, run: Callable[[], int]) -> NoReturn:
    """Ends only on Ctrl-C. `naming` is what names the user's packages."""
    while True:
        before = _stamps(named_sources(naming))  # first, so that an edit during the run counts
        try:
            run()
        except UsageError as error:  # the next edit may mend it
            print(f"graphparity: error: {printable(str(error))}", file=sys.stderr)
        print(f"\nWatching {len(before)} source files. Press Ctrl-C to stop.", flush=True)
        changed = _next_change(naming, before)
        # Python would trust a cached module whose source has the same size and the same second.
        for cached in (
            each for file in changed for each in file.parent.glob(f"__pycache__/{file.stem}.*.pyc")
        ):
            with suppress(OSError):
                cached.unlink()
        print(
            printable(f"{first_few(sorted({file.name for file in changed}), _SHOWN_FILES)} changed."),
            end="\n\n",
        )


def _stamps(files: set[Path]) -> dict[Path, str]:
    return {file: stamp_of(file) for file in files}


def _next_change(naming: object, before: dict[Path, str]) -> list[Path]:
    while True:
        files = named_sources(naming) | before.keys()
        for _ in range(_POLLS_A_LISTING):
            now = _stamps(files)
            time.sleep(_POLL_SECONDS)
            if now != before and now == _stamps(files):  # an editor may save in several steps
                return sorted(file for file in files if now[file] != before.get(file))
