import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Loaded here, because pytester forgets the modules that a run imports, and with them the fork server.
import graphparity.pytest_plugin.fixture  # noqa: F401
from graphparity.golden.target import file_name
from graphparity.store.results import read_result

HEADER = """
import pytest
from graphparity import LLMTestCase, Result, check

MODEL = "adoption_faults:model"
SMALL = {"prompts": ["one prompt", "and another"], "steps": 3, "cache": True}
HARMLESS, SKEWED, CRASHING, COUNTED = (
    f'patch("adoption_faults:{name}")' for name in ("harmless", "skewed", "crashing", "counted")
)
"""


@pytest.fixture
def project(request, monkeypatch):
    """pytester, with the environment put back: each new one costs a fork server."""
    before = dict(os.environ)
    pytester = request.getfixturevalue("pytester")
    for name in os.environ.keys() - before.keys():
        monkeypatch.delenv(name)
    for name, value in before.items():
        if name != "PYTEST_ADDOPTS":
            monkeypatch.setenv(name, value)
    pytester.makeini("[pytest]")
    return pytester


def write(project, tests):
    Path("test_fast.py").write_text(HEADER + tests)


def ids(project, *flags):
    lines = project.runpytest("--collect-only", "-q", *flags).outlines
    return [line.partition("::test_it")[2] for line in lines if "::test_it" in line]


MATRIX = """
pytestmark = pytest.mark.parity(modes=["compile", "graph(sizes=[1,2])"])

@pytest.mark.parity(
    models=["tiny:llama"],
    cases=[LLMTestCase("tiny:opt", ["a"]), LLMTestCase("tiny:opt", ["b"])],
    dtypes=["bfloat16"],
)
def test_it(parity): ...
"""


def test_markers_multiply_into_readable_ids(project):
    write(project, MATRIX)
    assert ids(project) == [
        f"[{model}-{mode}-bfloat16]"
        for model in ("tiny:llama", "tiny:opt-case0", "tiny:opt-case1")
        for mode in ("compile", "graph(sizes=[1,2])")
    ]


def test_the_mode_option_overrides_its_ini_key_which_overrides_the_markers(project):
    write(project, MATRIX)
    project.makeini("[pytest]\nparity_mode = graph")
    assert ids(project)[0] == "[tiny:llama-graph-bfloat16]"
    assert ids(project, "--parity-mode", "compile+graph")[0] == "[tiny:llama-compile+graph-bfloat16]"


@pytest.mark.parametrize(
    ("arguments", "fixtures", "said"),
    [
        ('MODEL, modes=["grph"]', "parity", "*unknown mode 'grph'; did you mean 'graph'?"),
        ('MODEL, dtyps=["half"]', "parity", "*unknown key 'dtyps'; did you mean 'dtype'?"),
        ("models=[]", "parity", "*models is empty*"),
        ("MODEL", "", "*it would check nothing*"),
    ],
)
def test_a_wrong_marker_is_one_line_at_collection(project, arguments, fixtures, said):
    write(project, f"@pytest.mark.parity({arguments})\ndef test_it({fixtures}): ...")
    ran = project.runpytest()
    ran.assert_outcomes(errors=1)
    ran.stdout.fnmatch_lines([f"test_fast.py::test_it: {said}"])
    ran.stdout.no_fnmatch_line("*marker.py*")


def test_a_marked_test_that_checks_nothing_fails(project):
    write(project, "@pytest.mark.parity(MODEL)\ndef test_it(parity): ...")
    ran = project.runpytest("--parity-json=parity.json")
    ran.assert_outcomes(failed=1)
    ran.stdout.fnmatch_lines(["*checked nothing; call parity.check()*"])
    assert json.loads(Path("parity.json").read_text())["verdict"] == "unverified"


VERDICTS = """
@pytest.mark.parity(MODEL, modes=[HARMLESS, SKEWED, CRASHING], reference=COUNTED, **SMALL)
def test_it(parity):
    parity.check()
"""


def assert_three_verdicts(ran):
    ran.assert_outcomes(passed=1, failed=2)
    ran.stdout.fnmatch_lines(["*request 0 (row 0 of a batch of 2), prefill", "*rerun: graphparity check *"])
    ran.stdout.no_fnmatch_line("*.py:*: ParityError")
    ran.stdout.fnmatch_lines(["*= graphparity =*", "UNVERIFIED *", "PASS *", "MISMATCH *"], consecutive=True)
    assert [check.verdict for check in read_result("parity.json").checks] == [
        "unverified",
        "pass",
        "mismatch",
    ]


def test_only_a_pass_passes_and_the_reference_is_computed_once(project):
    write(project, VERDICTS)
    assert_three_verdicts(project.runpytest("--parity-json=parity.json"))
    assert Path("references.log").read_text() == "computed\n"


def test_xdist_workers_share_the_reference_the_summary_and_a_golden_file(project, monkeypatch):
    golden = '@pytest.mark.parity(MODEL, modes=["graph", HARMLESS], **SMALL)\n'
    write(project, f"{VERDICTS}\n{golden}def test_kept(parity):\n    parity.golden()")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    flags = ("-n2", "-v", "--maxschedchunk=1", "--parity-json=parity.json", "--parity-update")
    ran = project.runpytest_subprocess(*flags)
    ran.assert_outcomes(passed=3, failed=2)
    ran.stdout.fnmatch_lines_random(["*gw0* test_fast.py::test_it*", "*gw1* test_fast.py::test_it*"])
    ran.stdout.fnmatch_lines(["*= graphparity =*", "UNVERIFIED *", "PASS *", "MISMATCH *"], consecutive=True)
    assert Path("references.log").read_text() == "computed\n"
    assert len(read_result("parity.json").checks) == 7
    assert ran.stdout.str().count("  wrote golden/pytest/") == len(list(Path("golden/pytest").iterdir())) == 1


def test_a_lacking_package_skips_with_its_reason_unless_skips_are_failures(project):
    Path("needs_more.py").write_text("import a_package_that_nobody_has")
    write(project, """def test_it(parity): parity(MODEL, 'patch("needs_more:patch")', **SMALL)""")
    ran = project.runpytest("-rs")
    ran.assert_outcomes(skipped=1)
    ran.stdout.fnmatch_lines(["SKIPPED*test_fast.py*a_package_that_nobody_has*"])
    project.runpytest("--parity-no-skip").assert_outcomes(failed=1)


def test_a_lacking_device_skips(project):
    write(project, '@pytest.mark.parity(MODEL, device="cpu")\ndef test_it(parity): parity.check()')
    ran = project.runpytest("-rs", "--parity-device=cuda:99")
    ran.assert_outcomes(skipped=1)
    ran.stdout.fnmatch_lines(["SKIPPED*this machine has no cuda:99 device*"])


def test_golden_answers_of_a_test_case_are_checked(project):
    marker = '@pytest.mark.parity(cases=[LLMTestCase(MODEL, ["one prompt"], ["never"])], mode=HARMLESS)'
    write(project, f"{marker}\ndef test_it(parity): parity.check()")
    ran = project.runpytest()
    ran.assert_outcomes(failed=1)
    ran.stdout.fnmatch_lines(["*request 0, token 0", '*expected "never", but the reference wrote *behind'])


def test_any_result_can_be_recorded_and_run_leaves_the_verdict_to_the_test(project):
    tests = """
def test_recorded(parity): parity.record(check(MODEL, SKEWED, **SMALL))
def test_empty(parity): parity.record(Result(()))
def test_run(parity): assert parity.run(MODEL, SKEWED, **SMALL).findings
"""
    write(project, tests)
    ran = project.runpytest()
    ran.assert_outcomes(passed=1, failed=2)
    ran.stdout.fnmatch_lines(["MISMATCH * in test_fast.py::test_recorded", "MISMATCH *::test_run"])


def test_a_golden_file_is_missing_then_written_then_matches_then_regresses(project):
    write(project, "@pytest.mark.parity(MODEL, mode=HARMLESS, **SMALL)\ndef test_it(parity): parity.golden()")
    missing = project.runpytest()
    missing.assert_outcomes(failed=1)
    missing.stdout.fnmatch_lines(["MISSING *", "*write it with `pytest *test_it* --parity-update`"])
    assert not Path("golden").exists()
    project.runpytest("--parity-update").assert_outcomes(passed=1)
    project.runpytest("--parity-mode=graph").assert_outcomes(passed=1)  # one file serves every mode
    Path("upgraded").touch()
    regressed = project.runpytest()
    regressed.assert_outcomes(failed=1)
    regressed.stdout.fnmatch_lines(["REGRESSED *"])


def test_a_released_golden_file_is_upgraded_as_its_check_advises(project):
    shutil.copytree(Path(__file__).parents[2] / "release/experts/golden", "golden/pytest")
    case = 'dtype="bfloat16", prompts=["The sea, the sea, the"], steps=4, top_k=5, name="experts"'
    write(project, f'def test_it(parity): parity.golden("routed_model:model", "graph", {case})')
    project.runpytest().stdout.fnmatch_lines(["*add --parity-upgrade to `pytest *"])
    project.runpytest("--parity-upgrade").assert_outcomes(passed=1)
    assert json.loads(Path("golden/pytest/experts.json").read_text())["rule"] == 2


def test_a_projects_own_parity_fixture_is_left_alone(project):
    write(project, "@pytest.fixture\ndef parity(): return 1\ndef test_it(parity): assert parity == 1")
    project.runpytest("--parity-mode=graph").assert_outcomes(passed=1)


def test_a_run_that_checks_nothing_imports_neither_torch_nor_numpy(project):
    test = """
import sys
def test_it():
    assert "graphparity.pytest_plugin.options" in sys.modules
    assert not {"torch", "numpy", "graphparity.checks.cases"} & sys.modules.keys()
"""
    Path("test_other.py").write_text(test)
    ran = project.runpytest_subprocess("-p", "no:hypothesispytest")
    ran.assert_outcomes(passed=1)
    ran.stdout.no_fnmatch_line("*= graphparity =*")


def test_a_golden_file_is_found_under_either_spelling_of_its_reference(pytester):
    pytester.makeini("[pytest]")
    pytester.makepyfile(
        test_it="""
        def test_it(parity):
            parity.golden("tiny:llama,layers=1", "graph(sizes=[2])", reference="graph", prompts=["a"])
    """
    )
    pytester.runpytest("--parity-update").assert_outcomes(passed=1)
    (file,) = pytester.path.glob("golden/pytest/*.json")
    file.rename(file.with_name(file_name("test_it.py::test_it against graph(sizes=[1,2,4,8])")))
    pytester.runpytest().assert_outcomes(passed=1)


@pytest.mark.slow
def test_an_older_pytest_still_runs_and_is_told_what_the_fixture_needs(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path / "old", "pytest==6.2.5"],
        check=True,
    )
    (tmp_path / "test_plain.py").write_text("def test_plain(): pass")
    (tmp_path / "test_ours.py").write_text("def test_ours(parity): pass")
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "old"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run(file):
        command = [sys.executable, "-m", "pytest", "-p", "graphparity.pytest_plugin", "--assert=plain", file]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)

    assert (plain := run("test_plain.py")).returncode == 0, plain.stderr
    assert "need pytest 7 or later, and this is 6.2.5" in run("test_ours.py").stdout


def test_a_factory_s_reference_is_run_again_for_each_check_unless_it_is_vouched_for(project):
    calls = "parity.check(MODEL, HARMLESS, reference=COUNTED, **SMALL | {'cache': None})"
    write(project, f"def test_it(parity):\n    {calls}\n    {calls}")
    project.runpytest().assert_outcomes(passed=1)
    assert Path("references.log").read_text() == "computed\n" * 2
