import subprocess
import sys
from pathlib import Path

import pytest

from graphparity.base import registry
from graphparity.base.dotted import import_failure, resolve
from graphparity.errors import CouldNotRun, Unavailable, UsageError
from graphparity.mode import part_class

FILES = {
    "own/__init__.py": "",
    "own/beside.py": "",
    "own/wrapped_library.py": "import wrapped_library",
    "own/wrapped_package/__init__.py": "",
    "own_namespace/other.py": "",
    "src/not_installed/__init__.py": "",
    "site-packages/shared_namespace/other.py": "",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    for folder in (tmp_path, tmp_path / "site-packages"):
        monkeypatch.syspath_prepend(folder)
    yield
    for name in ("own", "own_namespace", "shared_namespace"):
        sys.modules.pop(name, None)


def failure_of(line):
    Path("own/fast.py").write_text(f"\n{line}")
    with pytest.raises(CouldNotRun) as raised:
        resolve("own.fast:patch")
    return raised.value


@pytest.mark.parametrize(
    "line",
    [
        "from own.renamed import x",
        "from .renamed import x",
        "from . import renamed",
        "from own.beside import renamed",
        "import own_namespace.renamed",
        "import beside",
        "import not_installed",
        "import pytest.misspelt",
    ],
)
def test_a_broken_import_is_no_missing_package_and_its_line_is_named(line):
    failure = failure_of(line)
    assert (type(failure), str(failure).endswith("own/fast.py, line 2")) == (CouldNotRun, True)


def test_a_module_that_git_tracks_and_that_was_renamed_is_no_missing_package():
    Path("old_name.py").touch()
    subprocess.run("git init -q && git add . && mv old_name.py new_name.py", shell=True, check=True)
    assert type(failure_of("import old_name")) is CouldNotRun


@pytest.mark.parametrize(
    "name",
    ["nobody_has_it", "nobody_has_it.ops", "shared_namespace.absent", "wrapped_library", "wrapped_package"],
)
def test_a_package_that_is_not_installed_is_unavailable(name):
    assert type(failure_of(f"import {name}")) is Unavailable


def test_a_mode_with_a_broken_import_is_refused_in_one_line(monkeypatch):
    Path("own/fast.py").write_text("from own import renamed")
    monkeypatch.setattr(registry, "known_parts", lambda: {"mine": "own.fast:Mine"})
    with pytest.raises(UsageError, match=r"'mine' cannot be loaded: own\.fast has a broken import"):
        part_class("mine")


@pytest.mark.parametrize(
    ("missing", "is_skipped"), [("_any_name", False), ("declared_one", True), ("vllm", True)]
)
def test_in_a_project_with_native_code_only_a_declared_package_may_be_missing(
    missing, is_skipped, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernels.cu").touch()
    (tmp_path / "pyproject.toml").write_text('[project.optional-dependencies]\ngpu = ["Declared-One>=2"]')
    try:
        raise ModuleNotFoundError(f"No module named {missing!r}", name=missing)
    except ImportError as error:
        assert isinstance(import_failure("wrapper", error), Unavailable) == is_skipped
