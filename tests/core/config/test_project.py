import re
from pathlib import Path

import pytest

from adopted_project import command, configure
from graphparity import UsageError
from graphparity.config.project import read_project

MATRIX = """\
[defaults]
seed = 3
model = "tiny:opt"
env = { SHARED = "1", DROPPED = "1" }

[[case]]
name = "grid"  # modèles
models = ["tiny:llama", "org/Model-1B"]
modes = [
    "compile",
    "graph+compile",
]
dtypes = ["float32", "bf16"]
exclude = [{ model = "org/Model-1B", dtype = "bfloat16" }, { mode = "compile+graph", dtype = "fp32" }]
env = { THREADS = 4, DROPPED = false }

[[case]]
seed = 4
"""


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


def test_a_table_expands_to_models_by_modes_by_dtypes_less_its_excludes():
    configure(MATRIX)
    assert {entry.name: [str(mode) for mode in entry.case.modes] for entry in read_project().entries} == {
        "grid-tiny-llama-float32": ["compile"],
        "grid-tiny-llama-bfloat16": ["compile", "compile+graph"],
        "grid-org-Model-1B-float32": ["compile"],
        "tiny-opt": ["compile"],
    }


def test_a_case_overrides_the_defaults_and_adds_to_their_environment():
    configure(MATRIX)
    first, *_, last = (entry.case for entry in read_project().entries)
    assert (first.seed, first.env) == (3, {"SHARED": "1", "DROPPED": None, "THREADS": "4"})
    assert (last.seed, last.env) == (4, {"SHARED": "1", "DROPPED": "1"})


def test_cases_are_selected_by_their_own_name_or_their_tables():
    configure(MATRIX)
    project = read_project()
    assert (len(project.select(["grid"])), len(project.select(["grid-tiny-llama-float32"]))) == (3, 1)
    with pytest.raises(UsageError, match="did you mean 'grid'"):
        project.select(["gird"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same_and_keeps_its_line_numbers(encoding):
    configure(MATRIX)
    plain = read_project()
    Path("graphparity.toml").write_text(MATRIX, encoding=encoding, newline="\r\n")
    assert read_project() == plain
    Path("graphparity.toml").write_text(MATRIX + "sead = 1", encoding=encoding, newline="\r\n")
    with pytest.raises(UsageError, match="line 19: unknown key 'sead'"):
        read_project()


@pytest.mark.parametrize(
    ("written", "mistake", "said"),
    [
        ("seed = 4", "stpes = 4", "line 18: unknown key 'stpes'; did you mean 'steps'?"),
        ("[defaults]", "[default]", "line 1: unknown key 'default'; did you mean 'defaults'?"),
        ("seed = 4", "seed = ", "line 18: not valid TOML"),
        ("seed = 3", "seed = -3", "line 2: seed must be from 0"),
        ("seed = 4", 'seed = "4"', "line 18: case.seed must be a whole number"),
        ("seed = 4", 'prompts = "one"', "line 18: case.prompts must be a list"),
        ("seed = 4", 'golden_answers = ["a"]', "line 18: 0 prompts have 1 golden_answers"),
        ("seed = 4", 'prompt_file = "absent.txt"', "line 18: cannot read absent.txt"),
        ("seed = 4", 'mode = "eager"', "line 17: eager is its own reference"),
        ("seed = 4", "modes = []", "line 18: modes is empty"),
        ("seed = 4", 'mode = ["graph"]', "line 18: mode takes one value; for a list, write modes"),
        ("seed = 4", 'dtype = "half"\ndtypes = ["half"]', "line 19: both dtype and dtypes"),
        ("seed = 4", 'name = "GRID-tiny-llama-float32"', "line 17: two cases are called"),
        ('"graph+compile"', '"grph"', "line 9: unknown mode 'grph'; did you mean 'graph'?"),
        ('"bf16"', '"bf17"', "line 13: unknown dtype 'bf17'"),
        ('dtype = "fp32"', 'dtype = "fp16"', "line 14: this exclude matches none"),
        ('dtype = "fp32"', 'dtipe = "fp32"', "line 14: unknown key 'dtipe'; did you mean 'dtype'?"),
        ("THREADS = 4", "THREADS = true", "line 15: give THREADS as text"),
        ("THREADS = 4", '"A=B" = 4', "line 15: env: 'A=B' cannot be a variable"),
        ('model = "tiny:opt"', "", "line 17: this case names no model"),
        ("seed = 4", "[[case.known_failure]]", "line 18: known_failure needs 'reason'"),
        ("seed = 4", "[case.known_failure]", "begin each with [[case.known_failure]]"),
        ("seed = 4", 'known_failure = [{reason = "r", verdict = "unverified"}]', "any crash would fit"),
        ("seed = 4", 'known_failure = [{reason = "r", mode = "graph"}]', "matches none"),
        ("seed = 4", 'known_failure = [{reason = "r"}, {reason = "s"}]', "a known failure twice"),
    ],
)
def test_a_mistake_is_named_with_its_line(written, mistake, said):
    configure(MATRIX.replace(written, mistake))
    with pytest.raises(UsageError, match=re.escape(said)):
        read_project()


def test_pyproject_is_found_from_a_subfolder_and_paths_are_relative_to_it(tmp_path, monkeypatch):
    table = '[[tool.graphparity.case]]\nmodel = "tiny:llama"\nprompt_file = "prompts.txt"\n'
    Path("pyproject.toml").write_text(f'[project]\nname = "mine"\n{table}')
    Path("prompts.txt").write_text("first\nsecond\n")
    Path("tests").mkdir()
    monkeypatch.chdir("tests")
    project = read_project()
    assert (project.root, project.entries[0].case.prompts) == (tmp_path, ("first", "second"))


def test_a_config_above_the_repository_is_not_taken(monkeypatch):
    configure(MATRIX)
    Path("inner/.git").mkdir(parents=True)
    monkeypatch.chdir("inner")
    with pytest.raises(UsageError, match="run `graphparity init`"):
        read_project()


def test_init_writes_a_config_whose_commented_examples_are_valid_too(capsys):
    assert command(capsys)("init").code == 0
    assert [entry.name for entry in read_project().entries] == ["llama"]
    configure(re.sub(r"(?m)^# (\[\[|\w+ = )", r"\1", Path("graphparity.toml").read_text()))
    entries = read_project().entries
    assert (len(entries), sum(len(entry.known) for entry in entries)) == (5, 2)


@pytest.mark.parametrize("name", ["graphparity.toml", "pyproject.toml"])
def test_init_neither_replaces_nor_hides_a_config(capsys, name):
    Path(name).write_text("[tool.graphparity]\n")
    assert command(capsys)("init").code == 2
    assert [path.read_text() for path in Path().glob("*.toml")] == ["[tool.graphparity]\n"]
