"""A command's wall time, and the peak memory of all its processes together."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.2


@dataclass(frozen=True)
class Measurement:
    started: float  # by time.monotonic, which all processes share
    seconds: float
    peak_bytes: int
    first_line_seconds: float


def measure(
    command: Sequence[object], caches: Path, memory: bool = False, exits: int = 0, **variables: str
) -> Measurement:
    """Sampling memory takes time of its own, so it is off unless asked for."""
    # Inductor keeps its precompiled headers in the temporary folder, whatever its cache's variable says.
    (temporary := caches / "tmp").mkdir(parents=True, exist_ok=True)
    folders = {"TORCHINDUCTOR_CACHE_DIR": str(caches), "TMPDIR": str(temporary)}
    environment = os.environ | folders | {"GRAPHPARITY_CACHE_MB": "0"} | variables
    started, peak = time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as log:
        words = list(map(str, command))
        process = subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, stderr=log, text=True)
        while memory and process.poll() is None:
            peak = max(peak, _proportional_set_size(process.pid))
            time.sleep(_SAMPLE_SECONDS)
        printed = process.stdout.readline()
        first_line = time.monotonic() - started
        printed += process.stdout.read()
        if process.wait() != exits:
            log.seek(0)
            sys.exit(f"{printed}{log.read()[-3000:]}\n{command} exited with {process.returncode}")
    return Measurement(started, time.monotonic() - started, peak, first_line)


def _proportional_set_size(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (root := psutil.Process(pid), *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total
