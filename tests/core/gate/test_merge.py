import json
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from adopted_project import case, configure, patch
from graphparity.gate.rows import GateRow, Status
from graphparity.gate.task import Task
from graphparity.results.check import Check, Verdict
from graphparity.store.results import read_result

VERDICTS = {"good": Verdict.PASS, "bad": Verdict.MISMATCH, "lacking": Verdict.UNVERIFIED}


@pytest.fixture
def by_name(monkeypatch):
    """A case's name decides its verdict. What is tested is the bookkeeping between the files."""

    def rows(task, *arguments):
        verdict = VERDICTS[task.name.rstrip("0123456789")]
        check = Check("m", "compile", "float32", verdict, unavailable=verdict is Verdict.UNVERIFIED)
        golden = [GateRow(task.name, Check("m", "eager", "float32", Verdict.PASS), Status.PASS, golden=True)]
        return [GateRow(task.name, check, Status(verdict.value)), *golden * bool(task.target)]

    monkeypatch.setattr(Task, "run", rows)
    return lambda *names, top="": configure(top, *(case(name=name) for name in names))


@pytest.fixture
def shards(run):
    def write(count, *flags, only=None):
        indices = only or range(1, count + 1)
        return [run("gate", "--shard", f"{i}/{count}", "--json", f"{i}.json", *flags).code for i in indices]

    return write


def load(path):
    return json.loads(Path(path).read_text())


def test_merged_shards_give_the_whole_gates_output_reports_and_exit_code(run, shards, everything):
    known = '[[case.known_failure]]\nreason = "a wrong scale"\n'
    tables = [case(name="known", modes=[patch("skewed")]), known, case(name="mended", golden=False), known]
    configure('golden_dir = "golden"', *tables)
    whole = everything(run, "gate")
    assert [row["status"] for row in whole["json"]["checks"]] == [
        "known failure",
        "missing",
        "unexpected pass",
    ]
    assert shards(3) == [3, 1, 0]
    assert everything(run, "merge", "3.json", "2.json", "1.json") == whole


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_every_case_falls_to_one_shard_and_comes_back_in_order(run, by_name, shards, count):
    by_name(*(names := [f"good{number}" for number in range(5)]))
    assert shards(count) == [0] * count
    files = [f"{index}.json" for index in range(count, 0, -1)]
    sizes = [len(load(file)["checks"]) for file in files]
    assert (sum(sizes), max(sizes) - min(sizes) <= 1) == (5, True)
    assert run("merge", *files, "--json", "all.json").code == 0
    assert [row["name"] for row in load("all.json")["checks"]] == names
    assert load("all.json")["verdict"] == "pass"


def test_half_precision_cases_with_their_twins_are_dealt_evenly(by_name, shards, run):
    configure(*(case(name=f"good{n}", dtype=["float32", "bfloat16"][n % 2]) for n in range(4)))
    shards(2)
    assert load("1.json")["shard"]["cases"] == {"good0": 1, "good1": 1, "good2": 2, "good3": 2}


def test_no_report_of_one_shard_says_that_the_gate_passes(run, by_name, everything):
    by_name("good1", "bad")
    part = everything(run, "gate", "--shard", "1/2")
    assert (part["code"], part["json"]["verdict"]) == (0, "unverified")
    for kind in ("out", "html", "junit", "markdown"):
        assert "Shard 1/2 has no failure" in part[kind]
        assert "gate passes" not in part[kind]
    assert everything(run, "gate", "--shard", "2/2")["json"]["verdict"] == "mismatch"


@pytest.mark.parametrize(("names", "code"), [(["good1", "good2"], 3), (["good"], 3), (["bad", "good"], 1)])
def test_a_missing_shard_fails_every_report_even_if_it_was_empty(
    run, by_name, shards, everything, names, code
):
    by_name(*names)
    shards(2)
    merged = everything(run, "merge", "1.json")
    assert (merged["code"], merged["json"]["checks"][-1]["status"]) == (code, "missing")
    assert merged["json"]["verdict"] != "pass"
    assert ElementTree.fromstring(merged["junit"]).get("errors") == "1"
    assert all("gate --shard 2/2" in merged[kind] for kind in ("out", "html", "junit", "markdown"))


@pytest.mark.parametrize(
    ("names", "code"), [(["lacking", "good"], 0), (["lacking1", "lacking2"], 3), ([], 3)]
)
def test_only_the_whole_gate_must_compare_a_fast_path(run, by_name, shards, names, code):
    by_name(*names, top='golden_dir = "golden"')  # a skipped case's reference still matches its golden file
    assert shards(2, "--skip-unavailable") == [0, 0]
    assert run("merge", "1.json", "2.json").code == run("gate", "--skip-unavailable").code == code


def test_an_interrupted_shard_does_not_leave_its_last_pass_behind(run, by_name, shards, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    by_name("good1", "good2")
    shards(2)
    monkeypatch.setattr(Task, "run", interrupt)
    assert shards(2, only=[2]) == [130]
    ran = run("merge", "1.json", "2.json")
    assert (ran.code, "2.json was cut short" in ran.out) == (3, True)


def test_shards_that_stop_at_a_broken_config_do_not_merge_to_their_last_pass(run, by_name, shards):
    by_name("good1", "good2")
    assert shards(2) == [0, 0]
    checks = load("1.json")["checks"]
    Path("graphparity.toml").write_text("[[case")
    assert shards(2) == [2, 2]
    by_name("good1", "good2")
    assert run("merge", "1.json", "2.json").code == 3
    assert load("1.json")["checks"] == checks


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda data: data["checks"].pop(), 3),
        (lambda data: data["checks"].clear(), 3),
        (lambda data: data["checks"][0].update(name="good1"), 3),
        (lambda data: (data["checks"].clear(), data["shard"]["rows"].clear()), 3),
        (lambda data: data["checks"][0].pop("status"), 2),
        (lambda data: data["checks"][0].update(status="flaky"), 2),
        (lambda data: data["shard"].update(index=3), 2),
        (lambda data: data["shard"].update(count=10**9), 2),
        (lambda data: data["shard"].update(cases=[]), 2),
        (lambda data: data["shard"]["origin"].update(version="0.0.1"), 2),
        (lambda data: data.pop("shard"), 2),
        (lambda data: data.update(schema=99), 2),
    ],
)
def test_a_damaged_shard_never_passes(run, by_name, shards, damage, code):
    by_name("good1", "good2", top='golden_dir = "golden"')
    shards(2)
    damage(data := load("2.json"))
    Path("2.json").write_text(json.dumps(data))
    ran = run("merge", "1.json", "2.json")
    assert (ran.code, ran.err.count("\n")) == (code, code == 2)


def commit():
    who = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", *who, "commit", "-q", "--allow-empty", "-m", "Change"], check=True)


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (None, ["--shard", "2/3"], "shards 1/2 and 2/3"),
        (None, ["--shard", "1/2"], "both shard 1/2"),
        (None, ["good1"], "different cases"),
        (None, ["--device", "cuda"], "--device differ"),
        (None, ["--skip-unavailable"], "only one had --skip-unavailable"),
        (lambda: configure(case(name="good1"), case(name="good2", atol=9)), [], "configs"),
        (lambda: Path("golden/good1.json").write_text("{}"), [], "golden files differ"),
        (commit, [], "different commits"),
    ],
)
def test_shards_of_different_gates_are_refused(run, by_name, shards, change, flags, cause):
    by_name("good1", "good2")
    Path("golden").mkdir()
    commit()
    shards(2, only=[1])
    if change:
        change()
    shards(2, *flags, only=[2])
    ran = run("merge", "1.json", "2.json")
    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert cause in ran.err


@pytest.mark.parametrize(
    ("in_git", "edited", "code"),
    [
        (True, "kernel.py", 2),
        (True, "../beside/kernel.cu", 2),
        (True, "ignored/generated.py", 0),
        (True, "notes.txt", 0),
        (False, "kernel.py", 2),
        (False, "deep/new.py", 2),
        (False, "../on_path/named/helper.py", 2),
        (False, "venv/lib/site-packages/other.py", 0),
    ],
)
def test_a_shard_that_ran_on_other_source_files_is_refused(
    run, by_name, shards, monkeypatch, in_git, edited, code
):
    configure(case(name="good1", modes=['patch("named.fast:patch")']), case(name="good2"))
    Path("kernel.py").write_text("scale = 1")
    Path(".gitignore").write_text("ignored/")
    Path("../on_path/named").mkdir(parents=True)
    monkeypatch.syspath_prepend(Path("../on_path").resolve())
    if in_git:
        subprocess.run("git init -q .. && git add .", shell=True, check=True)
    shards(2, only=[1])
    Path(edited).parent.mkdir(parents=True, exist_ok=True)
    Path(edited).write_text("scale = 2")
    shards(2, only=[2])
    ran = run("merge", "1.json", "2.json")
    assert (ran.code, "different source files" in ran.err) == (code, code == 2)


def test_shards_from_checkouts_in_other_places_and_with_other_line_endings_merge(
    run, by_name, shards, monkeypatch
):
    for index, ending in ((1, b"\n"), (2, b"\r\n")):
        Path(f"../checkout{index}").mkdir()
        monkeypatch.chdir(f"../checkout{index}")
        by_name("good1", "good2")
        Path("kernel.py").write_bytes(b"scale = 1" + ending)
        shards(2, only=[index])
    assert run("merge", "../checkout1/1.json", "2.json").code == 0


def test_a_shard_whose_rerun_was_refused_for_a_flag_does_not_merge(run, by_name, shards):
    by_name("good1", "good2")
    assert shards(2) + shards(2, "--bogus", only=[1]) == [0, 0, 2]
    assert run("merge", "1.json", "2.json").code == 3


def test_one_shard_does_not_read_as_a_pass(by_name, shards):
    by_name("good1", "bad")
    shards(2)
    assert [read_result(path).verdict for path in ("1.json", "2.json")] == ["unverified", "mismatch"]
    assert "this is one shard" in str(read_result("1.json"))


def test_half_a_file_no_file_or_an_output_over_a_shard_is_refused(run, by_name, shards):
    by_name("good1", "good2")
    shards(2)
    Path("half.json").write_text(Path("2.json").read_text()[:-200])
    for words in (["half.json"], ["absent.json"], ["2.json", "--json", "2.json"]):
        ran = run("merge", "1.json", *words)
        assert (ran.code, ran.err.count("\n"), words[0] in ran.err) == (2, 1, True)
    assert run("merge", "1.json", "2.json").code == 0


def test_a_shard_does_not_call_other_shards_cases_gone(run, gate, by_name):
    by_name("good1", "good2", "good3")
    gate()
    by_name("good1", "good2")
    out = run("gate", "--shard", "1/2", "--compare", "gate.json").out
    assert ("good2" in out, "good3: m  compile  float32: no longer run" in out) == (False, True)


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1/0", "2", "1/2/3", "a/b", "1/99999", ""])
def test_a_wrong_shard_is_refused_before_anything_runs(gate, shard):
    configure(case())
    ran = gate("--shard", shard)
    assert (ran.code, ran.out, "I from 1 to N" in ran.err) == (2, "", True)


@pytest.mark.parametrize("changed", ["kernel.py", "graphparity.toml"])
def test_shards_that_are_all_from_before_an_edit_do_not_pass(run, by_name, shards, changed):
    by_name("good1", "good2")
    Path("kernel.py").write_text("")
    shards(2)
    assert run("merge", "1.json", "2.json").code == 0
    Path(changed).write_text(Path(changed).read_text() + "\n# an edit\n")
    ran = run("merge", "1.json", "2.json")
    assert ran.code == 3 and "have changed since they ran" in ran.out
