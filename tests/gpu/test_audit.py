"""The audit and the false-alarm sweep, under real CUDA graphs."""

import runpy
from functools import partial

import pytest

from checking import MEMO
from gpu.suite import DEVICE, MARKS, ROOT, given
from graphparity.audit import run_audit
from graphparity.checks.api import make_case
from graphparity.reports.terminal import render_audit
from graphparity.results.text import render_check
from graphparity_modes.faults.library import catalogue

pytestmark = MARKS

with pytest.MonkeyPatch.context() as _patch:
    _patch.syspath_prepend(ROOT / "benchmarks")
    harmless_checks = runpy.run_path(str(ROOT / "benchmarks" / "false_alarms.py"))["harmless_checks"]

SHARES = 6
EVERY_CHANGE = list(catalogue())
HALF_ONLY = [name for name, change in catalogue().items() if change.half_only]


def auditing(names, **options):
    case = make_case("tiny:llama", "graph", device=DEVICE, **options)
    return partial(run_audit, case, names, memo=MEMO)


@given(
    **{f"share_{share + 1}": auditing(EVERY_CHANGE[share::SHARES]) for share in range(SHARES)},
    bfloat16=auditing(HALF_ONLY, dtype="bfloat16", twin=False),
)
def test_the_audit_catches_every_fault_and_raises_no_alarm(outcome):
    assert outcome.verdict == "pass", render_audit(outcome)
    assert outcome.applicable(harmless=False)


@given(**{f"seed_{seed}": partial(list, harmless_checks(seed, DEVICE)) for seed in range(2000, 2012)})
def test_no_harmless_change_raises_an_alarm(outcome):
    assert len(outcome) >= 4
    assert [render_check(check) for check in outcome if not check.ok] == []
