import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HEAVY = {"torch", "transformers", "triton", "vllm"}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").partition(".")[0]


def test_the_core_imports_neither_the_modes_nor_torch():
    files = list((ROOT / "harness").rglob("*.py"))
    assert len(files) > 20
    assert [str(f) for f in files if {*HEAVY, "graphparity_modes"} & set(imported_packages(f))] == []


@pytest.mark.parametrize("arguments", [["--help"], ["check", "--help"], ["modes"]])
def test_help_and_the_list_of_modes_import_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "graphparity", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "graphparity.flow" in modules
    assert not HEAVY & modules
