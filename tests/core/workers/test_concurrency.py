from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from checking import PROMPTS, patch
from graphparity import UsageError, check
from graphparity.base.workload import Batch, Request, Workload
from graphparity.checks.api import make_case
from graphparity.checks.cases import run_case
from graphparity.flow.memo import Memo
from graphparity.runner import Facts
from graphparity.workers.concurrency import AT_ONCE_VARIABLE, sides_at_once

GIB = 2**30
ROOMY = Facts(100, 100, weight_count=10**8, free_memory=64 * GIB, provenance={"threads": 4})
SMALL = {"prompts": PROMPTS, "steps": 6}


def workload_of(rows, steps):
    return Workload((Batch((Request((1,), steps),) * rows),))


@pytest.fixture(autouse=True)
def whole_machine(monkeypatch):
    for name in ("PYTEST_XDIST_WORKER_COUNT", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


def meeting(name):
    return f'patch("concurrency_doubles:{name}")'


@pytest.fixture
def two_at_once(monkeypatch, tmp_path):
    monkeypatch.setattr("graphparity.checks.cases.sides_at_once", lambda *arguments: 2)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("options", "facts", "at_once"),
    [
        ({}, ROOMY, 4),
        ({}, replace(ROOMY, free_memory=12 * GIB), 2),
        ({}, replace(ROOMY, weight_count=7 * 10**9), 1),
        ({}, replace(ROOMY, free_memory=None), 1),
        ({"device": "cuda"}, ROOMY, 1),
        ({"mode": ["graph", "tp"]}, ROOMY, 1),
        ({"mode": "generate"}, ROOMY, 1),
    ],
)
def test_sides_run_together_only_where_cores_and_memory_allow(options, facts, at_once):
    assert (
        sides_at_once(make_case("tiny:llama", **{"mode": "graph", **options}), facts, workload_of(8, 1000))
        == at_once
    )


def test_a_large_batch_leaves_room_for_fewer_sides():
    assert sides_at_once(make_case("tiny:llama", "graph"), ROOMY, workload_of(256, 2000)) == 1


@pytest.mark.parametrize(("name", "value"), [("PYTEST_XDIST_WORKER_COUNT", "8"), ("OMP_NUM_THREADS", "4")])
def test_eight_jobs_or_pytest_workers_do_not_each_count_on_all_the_memory(monkeypatch, name, value):
    monkeypatch.setattr("graphparity.workers.concurrency.core_count", lambda: 32)
    monkeypatch.setenv(name, value)
    assert sides_at_once(make_case("tiny:llama", "graph"), ROOMY, workload_of(1, 1)) == 2


def test_the_user_can_set_how_many_run_at_once(monkeypatch):
    case = make_case("tiny:llama", "graph")
    monkeypatch.setenv(AT_ONCE_VARIABLE, "1")
    assert sides_at_once(case, ROOMY, workload_of(1, 1)) == 1
    monkeypatch.setenv(AT_ONCE_VARIABLE, "0")
    with pytest.raises(UsageError, match="above 0"):
        sides_at_once(case, ROOMY, workload_of(1, 1))


def test_candidates_that_wait_for_each_other_both_finish(two_at_once):
    assert check("tiny:llama", [meeting("left"), meeting("right")], **SMALL).ok


def test_running_together_changes_no_result_and_computes_one_reference(request):
    modes = ["graph", patch("attention_scale"), patch("segfault"), 'compile(backend="eager")', "ngram"]

    def run():
        messages = []
        result = check("tiny:llama", modes, progress=messages.append, **SMALL)
        loads = [news.side for news in messages if "loading" in news.activity]
        assert (loads.count("the reference (eager)"), loads.count("the oracle")) == (1, 1)
        return [replace(each, seconds=0, output="") for each in result.checks]

    alone = run()
    request.getfixturevalue("two_at_once")
    assert run() == alone
    assert [each.verdict for each in alone[:4]] == ["pass", "mismatch", "unverified", "pass"]


def test_a_candidate_that_finished_before_its_oracle_failed_is_no_pass(two_at_once):
    result = check("user_code:random_model", "graph", **SMALL)
    assert "the reference itself looks wrong" in result.checks[0].reasons[0]


def test_an_error_in_one_side_stops_the_others_and_is_kept_as_no_verdict(two_at_once):
    memo = Memo()
    case = make_case("tiny:llama", [meeting("hangs"), meeting("refuses")], **SMALL)
    with pytest.raises(UsageError, match="return a model alone"):
        run_case(case, memo=memo)
    assert not psutil.pid_exists(int(Path("hanging").read_text()))
    assert run_case(make_case("tiny:llama", "graph", **SMALL), memo=memo).ok


def test_one_side_has_ended_before_the_next_loads_when_both_do_not_fit(monkeypatch, tmp_path):
    monkeypatch.setattr("graphparity.workers.concurrency._BYTES_PER_SIDE", 2**60)
    monkeypatch.setattr("graphparity.workers.concurrency.allowed_at_once", lambda threads: 4)
    monkeypatch.chdir(tmp_path)
    assert check("concurrency_doubles:lonely_model", ["graph", "graph(sizes=[4])"], **SMALL).ok
    assert len(Path("loaded").read_text().split()) == 4
