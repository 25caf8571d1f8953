"""`pytest -m gpu` needs only a checkout, torch, transformers, Triton, pytest and Hypothesis."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
ABSENT = ["torchao", "ray", "playwright", "gguf", "psutil", "markdown_it", "build", "vllm", "xdist"]

# An editable install is a path entry or a finder, and a plugin's entry point.
BARE_PYTEST = f"""
import importlib.metadata, sys, pytest
sys.modules.update(dict.fromkeys({ABSENT}))
sys.path[:] = [entry for entry in sys.path if not entry.endswith(("harness", "compile_modes"))]
found = importlib.metadata.Distribution.discover
def discover(**keywords):
    return (one for one in found(**keywords) if one.name != "graphparity")
importlib.metadata.Distribution.discover = discover
sys.exit(pytest.main(["-m", "gpu", "-q", "-rs", "-p", "no:cacheprovider"]))
"""


@pytest.mark.slow
def test_the_gpu_suite_is_collected_and_skipped_with_nothing_optional_and_nothing_installed():
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    bare = {"CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "REHEARSE_GPU_TESTS": ""}
    command = [sys.executable, "-c", BARE_PYTEST]
    run = subprocess.run(command, cwd=TESTS.parent, env=inherited | bare, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.match(r"(\d+) skipped(, \d+ warnings?)? in", run.stdout.splitlines()[-1])[1]) > 50
    assert "no CUDA device" in run.stdout
