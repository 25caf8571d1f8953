import runpy
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sweep", "seed"),
    [*(("tiny", seed) for seed in (2001, 2002, 6010)), ("serve", 2002), ("requests", 2001)],
)
def test_no_harmless_change_raises_an_alarm(sweep, seed, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    checks = list(runpy.run_path(str(BENCHMARKS / "false_alarms.py"))["harmless_checks"](seed, sweep=sweep))
    assert len(checks) >= 4
    assert [check for check in checks if not check.ok] == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2001, pytest.param(2002, marks=pytest.mark.long)])
def test_no_right_sampler_raises_an_alarm(seed, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    (check,) = runpy.run_path(str(BENCHMARKS / "false_alarms.py"))["harmless_checks"](seed, sweep="sampled")
    assert check.ok, check
