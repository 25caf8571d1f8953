"""Follows a page as its reader would: in an empty folder, from top to bottom."""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from importlib import invalidate_caches
from itertools import pairwise
from pathlib import Path

from graphparity.base import registry
from graphparity.cli.main import main
from graphparity.config.project import OpEntry, read_project
from manual import commands, costs, mentions, python_blocks
from manual.pages import ROOT, blocks, spans, text_under

_CONFIG = Path("graphparity.toml")
_PACKAGES = {
    "graphparity",
    "graphparity_modes",
    "numpy",
    "pytest",
    "torch",
    "triton",
    *sys.stdlib_module_names,
}
_READS = ("prompts", "guide", "compare", "config")  # flags that name a file


@dataclass(frozen=True)
class Example:
    place: str
    run: object  # a function that asserts
    obstacle: str | None


class Reader:
    """`examples` validates each one. The caller runs it, or not, before it asks for the next."""

    def __init__(self, page, folder, monkeypatch):
        self._page, self._monkeypatch = page, monkeypatch
        self._config, self._config_obstacle = "", "the page has no config yet"
        shutil.copytree(Path(__file__).parent / "reader", folder, dirs_exist_ok=True)
        (folder / "examples").symlink_to(ROOT / "examples")
        monkeypatch.chdir(folder)
        monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
        for place in (ROOT / "examples" / "kernels", folder):
            monkeypatch.syspath_prepend(place)

    def examples(self):
        page = blocks(self._page)
        for block in (block for block in page if block.file_name):
            Path(block.file_name).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file_name).write_text(block.text)
        invalidate_caches()
        for block in page:
            with self._blamed(f"line {block.line}") as place:
                if block.language == "python":
                    yield from self._python(place, block)
                elif block.language == "toml":
                    yield from self._toml(place, block)
                else:
                    for command in commands.commands_in(block.text):
                        yield from self._command(f"{place}: {shlex.join(command.words)}", command)
        own_words = set(
            re.findall(r"\w+", "".join(b.text for b in page if b.file_name or b.language == "json"))
        )
        for span in spans(self._page):
            with self._blamed(f"`{span}`"):
                mentions.validate(span, own_words)

    @contextlib.contextmanager
    def _blamed(self, where):
        try:
            yield f"{self._page.name}, {where}"
        except Exception as error:
            raise AssertionError(f"{self._page.name}, {where}: {error}") from error

    def _command(self, place, command):
        commands.validate_names(command)
        if command.words[:2] == ("pip", "install"):
            self._install(command.words[-1])
        if (
            command.words[0] != "graphparity"
            or command.is_synopsis
            or {"--help", "--version"} & {*command.words}
        ):
            return
        arguments, case = commands.read(command)

        def run():
            with self._monkeypatch.context() as patch:
                for variable in command.variables:
                    patch.setenv(*variable.split("=", 1))
                assert main(command.words[1:]) == command.exit_code, place

        obstacle = costs.of_text(" ".join(command.words)) or (case and costs.of_checked(case))
        yield Example(place, run, obstacle or self._obstacle(command, arguments))

    def _obstacle(self, command, arguments):
        name, given = command.words[1], vars(arguments)
        unnamed = [word for before, word in pairwise(command.words) if not before.startswith("-")]
        reads = [*(word for word in unnamed if word.endswith(".json")), *filter(None, map(given.get, _READS))]
        if missing := [path for path in reads if not Path(path).exists()]:
            return f"nothing that ran wrote {missing[0]}"
        if name in ("gate", "golden"):
            return self._config_obstacle or (
                "config" in given and given["config"] and "its config is another"
            )
        if name == "hunt":
            return "it takes as many minutes as it is given"
        if name == "audit" and not arguments.only:
            return "the whole library takes minutes"
        return costs.of_model(given.get("model", "tiny:"), given.get("device"))

    def _install(self, target):
        """As much of pip as registers a mode. tests/test_example_mode.py uses the real one."""
        folders = (place / target for place in (Path.cwd(), ROOT))
        if not (folder := next((f for f in folders if (f / "pyproject.toml").is_file()), None)):
            return
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        if modes := project.get("entry-points", {}).get(registry.ENTRY_POINT_GROUP):
            (record := Path(f"{project['name'].replace('-', '_')}-0.dist-info")).mkdir()
            lines = [f"[{registry.ENTRY_POINT_GROUP}]", *(f"{name} = {to}" for name, to in modes.items())]
            (record / "entry_points.txt").write_text("\n".join(lines))
            (record / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
            self._monkeypatch.syspath_prepend(folder)
            registry.known_parts.cache_clear()

    def _toml(self, place, block):
        tables = tomllib.loads(block.text)
        if "project" in tables and "tool" not in tables:
            return
        # Such as [[case.known_failure]], which belongs to the case above it.
        self._config = self._config * isinstance(tables.get("case"), dict) + block.text
        _CONFIG.write_text(self._config)
        for name in re.findall(r'^prompt_file = "([\w./-]+)"', self._config, re.MULTILINE):
            if not Path(name).exists():
                _CONFIG.write_text(self._config.replace(name, "prompts.txt"))
        entries = read_project(_CONFIG).entries
        self._config_obstacle = costs.of_text(self._config) or costs.first(map(_entry_obstacle, entries))

        def run():
            if read_project(_CONFIG).keeps_goldens:
                assert main(["golden", "update", "-q"]) == 0, place
            assert main(["gate", "-q"]) == 0, place

        yield Example(place, run, self._config_obstacle or (None if entries else "it has no case"))

    def _python(self, place, block):
        source = block.text
        obstacles = [costs.of_text(source), *map(costs.of_checked, python_blocks.validate(source))]
        if undefined := python_blocks.undefined_names(source):
            obstacles.append(f"it is a fragment, without {', '.join(sorted(undefined))}")
        if "triton.jit" in source:
            obstacles.append("Triton reads a kernel from its file, so a later block imports it")
        if source in text_under("examples"):
            obstacles.append("it is a file of examples/, which has tests of its own")
        for module in {name.partition(".")[0] for name in python_blocks.imported_modules(source)} - _PACKAGES:
            if not any(
                (place / f"{module}.py").exists() for place in (Path(), ROOT / "examples" / "kernels")
            ):
                obstacles.append(f"it needs {module}")

        def run():
            if not re.search(r"^def test_", source, re.MULTILINE):
                return exec(compile(source, place, "exec"), {"__name__": "__main__"})
            Path("test_example.py").write_text(source)
            words = [sys.executable, "-m", "pytest", "test_example.py", "--parity-update", "--parity-no-skip"]
            with self._monkeypatch.context() as patch:
                patch.setenv("PYTHONPATH", ":".join(sys.path))
                done = subprocess.run(words, capture_output=True, text=True)
            assert done.returncode == 0, f"{place}\n{done.stdout}{done.stderr}"
            return None

        yield Example(place, run, costs.first(obstacles))


def _entry_obstacle(entry):
    if not isinstance(entry, OpEntry):
        return costs.of_checked(entry.case)
    return (
        costs.of_model("tiny:", entry.options.device)
        or ("compile" in entry.candidate and "it compiles")
        or None
    )
