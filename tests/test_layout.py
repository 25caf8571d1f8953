"""The rules of docs/architecture.md that import-linter cannot see. pyproject.toml holds the others."""

import ast
import re
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from graphparity.base import registry

ROOT = Path(__file__).parents[1]
CORE, MODES = ROOT / "harness" / "graphparity", ROOT / "compile_modes" / "graphparity_modes"
HEAVY = {"torch", "transformers", "triton", "vllm"}

# They take what users bring from an engine, in that engine's own words.
ADAPTERS = {"base/registry.py", "checks/hand_written.py", "cli/flags.py", "outside.py", "store/migrate.py"}


@cache
def trees(*roots):
    return {path: ast.parse(path.read_text()) for root in roots for path in sorted(root.rglob("*.py"))}


def texts(tree):
    """Its strings, less the docstrings."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in constants if isinstance(node.value, str)]


def module_name(path):
    root = CORE if path.is_relative_to(CORE) else MODES
    return ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")


def test_a_part_imports_no_torch_while_a_spec_is_parsed():
    program = f"import sys; sys.modules.update(dict.fromkeys({sorted(HEAVY)}))\n"
    program += "".join(f"import {module_name(path)}\n" for path in trees(MODES) if path.stem == "part")
    subprocess.run([sys.executable, "-c", program], check=True)


def test_only_the_command_line_prints():
    for path, tree in trees(CORE).items():
        if not path.is_relative_to(CORE / "cli") and path.name != "__main__.py":
            assert "print" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}, path


def test_the_core_names_no_mode_and_no_engine():
    parts = "|".join(registry.PARTS)
    naming = re.compile(rf"^({parts})$|\b({parts})\(|graphparity_modes|(?i:vllm|sglang|llama\.?cpp)")
    named = [
        (str(path.relative_to(CORE)), text)
        for path, tree in trees(CORE).items()
        for text in filter(naming.search, texts(tree))
    ]
    assert [found for found in named if found[0] not in ADAPTERS] == []


def test_each_dotted_string_in_the_source_names_something():
    modules = {module_name(path): tree for path, tree in trees(CORE, MODES).items()}
    dotted = [
        t for tree in modules.values() for t in texts(tree) if re.fullmatch(r"graphparity[\w.]+:\w+", t)
    ]
    assert len(dotted) > 20
    for module, _, name in (text.partition(":") for text in dotted):
        assert name in {getattr(node, "name", None) for node in modules[module].body}, f"{module}:{name}"


def test_no_function_or_class_is_dead():
    """One with a decorator that registers it, and a hook, are called by another name."""
    source = trees(CORE, MODES)
    uses = Counter(
        word for path in (*source, *ROOT.glob("docs/*.md")) for word in re.findall(r"\w+", path.read_text())
    )
    dead = [
        f"{module_name(path)}:{node.name}"
        for path, tree in source.items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        and uses[node.name] == 1
        and not node.name.startswith("pytest_")
        and not re.search(r"fault|harmless|register|command", " ".join(map(ast.unparse, node.decorator_list)))
    ]
    assert dead == []


def test_each_file_has_one_job():
    for path in trees(CORE, MODES):
        assert path.stem not in ("utils", "helpers", "common"), path
        assert len(path.read_text().splitlines()) <= 400, path


@pytest.mark.parametrize(("tests", "source"), [("core", CORE), ("modes", MODES)])
def test_each_folder_of_tests_has_its_folder_of_source(tests, source):
    root = ROOT / "tests" / tests
    folders = {path.parent.relative_to(root) for path in root.rglob("test_*.py")}
    folders -= {Path("inputs")}  # bad input, tried on every reader at once
    assert [folder for folder in folders if not (source / folder).is_dir()] == []


@pytest.mark.parametrize("arguments", [["--help"], ["check", "--help"], ["modes"]])
def test_help_and_the_list_of_modes_import_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "graphparity", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "graphparity.checks.cases" in modules
    assert not HEAVY & modules


@pytest.mark.parametrize("package", [CORE, MODES], ids=["core", "modes"])
def test_a_package_has_few_loose_modules(package):
    assert len(list(package.glob("*.py"))) <= 12


def calls(name):
    """The files that call this name."""
    return {
        module_name(path)
        for path, tree in trees(CORE, MODES).items()
        if any(isinstance(node, ast.Call) and ast.unparse(node.func) == name for node in ast.walk(tree))
    }


def test_one_place_derives_a_checks_verdict():
    assert calls("Check") == {"graphparity.results.check"}
    keywords = ((path, node) for path, tree in trees(CORE, MODES).items() for node in ast.walk(tree))
    setters = [
        module_name(path)
        for path, node in keywords
        if isinstance(node, ast.keyword) and node.arg == "verdict"
    ]
    assert setters == ["graphparity.results.check"]


def test_one_module_reads_and_writes_baselines_and_one_knows_the_older_ones():
    assert calls("stored_fields") - {"graphparity.golden.model"} == {"graphparity.store.baseline"}
    knowing = {
        module_name(p) for p in trees(CORE, MODES) if re.search(r"FIRST_RULE|e2926fc|8c77480", p.read_text())
    }
    assert knowing == {"graphparity.store.migrate"}


def test_no_code_that_judges_has_a_tuned_number_of_its_own():
    """What is left guards a division, stands for NaN, or lays out a grid of tests."""
    folders = (
        CORE / "judges",
        CORE / "stats",
        CORE / "flow",
        CORE / "checks",
        CORE / "ops",
        MODES / "ops",
        MODES / "modules",
    )
    own = {
        ast.unparse(node.targets[0])
        for path, tree in trees(*folders).items()
        for node in tree.body
        if path.stem != "constants" and isinstance(node, ast.Assign)
        if any(isinstance(each, ast.Constant) and type(each.value) is float for each in ast.walk(node))
    }
    assert own == {
        "_TINY",
        "_NAN",
        "_EDGES",
        "_RATES",
        "_QUANTILES",
        "_TEMPERATURES",
        "_LARGEST_EXPONENT",
        "_SCALE_STEP",
        "_SPECIAL_SHARE",
    }


def test_each_public_name_has_one_meaning():
    names = Counter(
        node.name
        for tree in trees(CORE, MODES).values()
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_one_module_asks_which_accelerator_it_has():
    asking = re.compile(r'(==|!=|in \(.*|startswith\() ?"cuda"')
    assert [path.name for path in trees(MODES) if asking.search(path.read_text())] == []
