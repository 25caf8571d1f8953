import json
import pickle
import re
from functools import reduce
from pathlib import Path

import pytest

from adopted_project import case, command, configure
from graphparity import UsageError
from graphparity.base import files
from graphparity.base import sizes as limits
from graphparity.checks.api import make_case
from graphparity.config.project import read_project
from graphparity.mode import MAX_SPEC_LENGTH, parse_mode
from graphparity.ops.golden import MAX_ELEMENTS
from graphparity.runner import Facts
from graphparity.store.baseline import read_golden, read_trace, write_trace
from graphparity.workloads.build import build_workload
from graphparity.workloads.prompts.file import read_prompts
from stored_samples import READERS, SAMPLES

EVERY_READER = {**READERS, "prompts.json": read_prompts, "graphparity.toml": read_project}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[3] / "docs" / "inputs.md").read_text()
    stated = {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
    for name, value in (stated | {"spec": MAX_SPEC_LENGTH, "op": MAX_ELEMENTS}).items():
        figure = f"{value // 2**20} MiB" if name.endswith("BYTES") else f"{value:,}"
        assert re.search(rf"\|{figure}[ |]", page), name


@pytest.mark.parametrize("name", EVERY_READER)
def test_a_file_over_the_limit_is_refused(name):
    with Path(name).open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(UsageError, match=r"over the limit of \d+ MiB"):
        EVERY_READER[name](Path(name))


def test_an_endless_file_is_refused():
    with pytest.raises(UsageError, match="over the limit of 1 MiB"):
        files.read_text("/dev/zero", 2**20)


def test_no_golden_file_or_trace_is_written_that_could_not_be_read(monkeypatch):
    golden, trace = read_golden(SAMPLES / "golden.json"), read_trace(SAMPLES / "reference.json")
    monkeypatch.setattr("graphparity.store.envelope.MAX_FILE_BYTES", 1000)
    for value in (golden, trace):
        with pytest.raises(UsageError, match="would be over the limit"):
            write_trace(Path("out.json"), value)
    assert not Path("out.json").exists()


@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 3, 600, 100_000])
@pytest.mark.parametrize("name", EVERY_READER)
def test_deep_nesting_is_refused(name, depth):
    Path(name).write_text("a = " * name.endswith("toml") + "[" * depth + "]" * depth)
    with pytest.raises(UsageError, match="64 levels"):
        EVERY_READER[name](Path(name))


def test_a_deep_key_and_a_deep_mode_are_refused():
    configure("a." * 100_000 + "a = 1")
    with pytest.raises(UsageError, match="64 levels"):
        read_project()
    with pytest.raises(UsageError, match="64 levels"):
        parse_mode(f'compile(options={{"a": {"[" * 70}{"]" * 70}}})')
    limits.require_shallow(reduce(lambda inner, _: [inner], range(limits.MAX_NESTING), 1), "at the limit")


@pytest.mark.parametrize(
    ("name", "head", "row"), [("p.txt", "", "a"), ("p.jsonl", "", '"a"'), ("p.csv", "text\n", "a")]
)
def test_reading_stops_at_the_first_prompt_over_the_limit(name, head, row):
    Path(name).write_text(head + f"{row}\n" * (limits.MAX_PROMPTS + 1) + '"never reached')
    with pytest.raises(UsageError, match="over the limit of 100,000 prompts"):
        read_prompts(name)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"steps": 100_001}, "steps must be from 1 to 100000"),
        ({"top_k": 1001}, "top_k must be from 1 to 1000"),
        ({"batch_size": 4097}, "batch_size must be from 1 to 4096"),
        ({"prompts": ["a"] * 100_001}, "from 1 to 100000 prompts"),
        ({"prompts": ["a" * 10_000_001]}, "prompt 1 is over the limit"),
        ({"prompts": ["a"] * 1000, "steps": 1000, "top_k": 1000}, "compared values"),
    ],
)
def test_a_case_over_a_limit_is_refused_before_anything_runs(options, said):
    with pytest.raises(UsageError, match=said):
        make_case("any", "graph", **options)


def test_a_large_real_case_is_within_the_limits():
    assert make_case("any", "graph", prompts=["a"] * 10_000, steps=512).top_k == 20


def test_a_built_workload_over_the_limit_is_refused_before_it_is_built():
    huge = make_case("any", "graph(sizes=[2048])", steps=100_000)
    with pytest.raises(UsageError, match="compared values"):
        build_workload(huge, huge.modes[0].traits, Facts(256, 2**20), encode=None)


def test_a_matrix_over_the_limit_is_refused():
    modes = [f"graph(sizes=[{size}])" for size in range(1, 102)]
    configure(case(model=None, models=[f"m{n}" for n in range(100)], modes=modes))
    with pytest.raises(UsageError, match="line 1: this case makes 10,100 checks"):
        read_project()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize("name", EVERY_READER)
def test_no_pickle_is_read(name, protocol):
    Path(name).write_bytes(pickle.dumps(Trap(), protocol))
    with pytest.raises(UsageError):
        EVERY_READER[name](Path(name))
    assert not Path("unpickled").exists()
    pickle.loads(Path(name).read_bytes())
    assert Path("unpickled").exists()


def test_a_cases_name_cannot_write_outside_the_golden_folder(tmp_path, monkeypatch, capsys):
    (project := tmp_path / "a" / "project").mkdir(parents=True)
    monkeypatch.chdir(project)
    configure(*(case(name=name, atol=0.01, steps=1) for name in ("../../out", str(tmp_path / "out"))))
    assert command(capsys)("golden", "update").code == 0
    written = list(tmp_path.rglob("*out*"))
    assert [path.parent for path in written] == [project / "golden"] * 2
    assert json.loads(min(written, key=lambda path: len(path.name)).read_text())["name"] == "../../out"


@pytest.mark.parametrize(
    ("name", "old", "new", "said"),
    [
        ("op-golden.json", r"\[2,3\],\[1,2\]", "[1000000,1000000],[0,0]", "shape is over the limit"),
        ("op-golden.json", '"array": "int64"', '"array": "U500000000"', "dtype or shape"),
        ("op-golden.json", '"array": "int64"', '"array": "object"', "dtype or shape"),
        ("op-golden.json", r'"shape": \[2\]', '"shape": [1000000,1000000]', "cannot reshape"),
        ("op-golden.json", "0.8576311,", "1e308,", "too large for float32"),
        ("golden.json", '"steps":2,', '"steps":1000000000,', "over the limit of 100,000 steps"),
        ("golden.json", r"t.:\[7,8\]", 't":[7,-8]', "no token id"),
        ("golden.json", '"vocab_nonfinite":0', f'"vocab_nonfinite":{2**70}', "no token id"),
        ("result.json", r'"seconds": [\d.]+', f'"seconds": {10**400}', "too large for a float"),
    ],
    ids=lambda value: value[:24],
)
def test_a_stored_file_cannot_claim_a_huge_size(name, old, new, said):
    Path(name).write_text(re.sub(old, new, (SAMPLES / name).read_text(), count=1))
    with pytest.raises(UsageError, match=said):
        READERS[name](Path(name))
