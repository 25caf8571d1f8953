"""Each pair of options and modes goes through every way to run a check.

CI draws a few pairs. `CROSSED_PAIRS=1000 pytest -n 2 tests/test_crossing.py` tries them all.
"""

import json
import os
import random
from itertools import combinations
from typing import get_args, get_type_hints

import pytest

from adopted_project import command, configure
from graphparity import UsageError, check
from graphparity.base import registry
from graphparity.case import DEFAULTS, OPTIONS, Case, Role, options_of
from graphparity.checks.api import make_case
from graphparity.mode import Stage, part_class
from graphparity.results.rerun import changed_flags

MODEL = "tiny:llama,layers=1"
SMALL = {
    "prompts": ["The sea rose over the wall, and over the wall, and over the", "def", "Seven"],
    "steps": 8,
}
FAULT = 'patch("adoption_faults:sharper_logits")'
# A part's example, or one that needs no compiler, download or user's code.
PARTS = {
    name: part_class(name).example for name in registry.PARTS if part_class(name).stage is not Stage.ENGINE
}
PARTS |= {
    "attention": 'attention("eager")',
    "compile": 'compile(backend="eager")',
    "draft": f'draft(model="{MODEL}")',
    "inject": 'inject("split-matmul")',
}
PARTS |= {"patch": 'patch("adoption_faults:harmless")', "serve": "serve(block=4, budget=16)"}
# They name what is checked, need a device, or only say where other options came from.
UNCROSSED = {"model", "modes", "device", "prompt_file", "prompt_field", "golden_answers"}


def values_of(name):
    hint = get_type_hints(Case)[name]
    return OPTIONS[name].tried or ((not DEFAULTS[name],) if bool in (hint, *get_args(hint)) else ())


INGREDIENTS = [("mode", spec) for spec in PARTS.values()]
INGREDIENTS += [(name, value) for name in OPTIONS if name not in UNCROSSED for value in values_of(name)]
PAIRS = [pair for pair in combinations(INGREDIENTS, 2) if pair[0][0] == "mode" or pair[0][0] != pair[1][0]]
DRAWN = random.Random(0).sample(PAIRS, min(len(PAIRS), int(os.environ.get("CROSSED_PAIRS", "3"))))


def test_every_option_has_a_value_to_be_crossed_with():
    assert {name for name in OPTIONS if not values_of(name)} == UNCROSSED


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def table(options, mode):
    keys = {"name": "crossed", "model": MODEL, "mode": mode, **options}
    return "[[case]]\n" + "".join(f"{key} = {toml(value)}\n" for key, value in keys.items())


@pytest.mark.parametrize("pair", DRAWN, ids=lambda pair: " ".join(f"{name}={value}" for name, value in pair))
def test_a_healthy_pair_passes_or_is_refused_and_a_gross_fault_in_it_is_found(
    pair, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    run, options = command(capsys), {name: value for name, value in pair if name != "mode"}
    healthy = "+".join(spec for name, spec in pair if name == "mode") or "graph"
    options = {"effort": "quick"} | ({} if "effort" in options else SMALL) | options
    faulty = f"{healthy}+{FAULT}"
    # Under `exact` a right mode that rounds otherwise is a mismatch too.
    right = (0, 1) if options.get("exact") else (0,)

    def expect(codes, *words):
        ran = run(*words)
        assert ran.code in codes or (ran.code == 2 and len(ran.err.splitlines()) == 1), ran
        return ran.code

    try:
        case, result = make_case(MODEL, healthy, **options), check(MODEL, [healthy, faulty], **options)
    except UsageError as refusal:
        assert "\n" not in str(refusal)
        return
    verdicts = {each.mode: each.verdict.exit_code for each in reversed(result.checks)}
    assert verdicts.pop(str(case.modes[0])) in right and list(verdicts.values()) == [1], result

    configure(table(options, healthy))
    if expect(right, "golden", "update", "-q") == 0:
        assert run("golden", "check", "-q").code == 0
        configure(table(options, faulty))
        assert run("golden", "check", "-q").code == 1
    configure(table(options, healthy))
    assert run("gate", "-q").code in right

    two_sided, workload = set(options_of(Role.TWO_SIDED)), set(options_of(Role.WORKLOAD))
    one_side = OPTIONS.keys() - two_sided - set(options_of(Role.CANDIDATES))
    prompts = [f"--prompt-json={json.dumps(options['prompts'])}"] if "prompts" in options else []
    free = ["--mode", case.reference, "--aim", healthy, *prompts, *changed_flags(case, one_side)]
    if expect((0,), "record", MODEL, *free, "-q", "-o", "reference.json") == 0:
        for mode, codes in ((healthy, right), (faulty, (1,))):
            guided = ["--mode", mode, "--guide", "reference.json", *changed_flags(case, one_side - workload)]
            assert run("record", MODEL, *guided, "-q", "-o", "candidate.json").code == 0
            rule = changed_flags(case, two_sided - {"reference", "twin", "modules"})
            ran = run("compare", "reference.json", "candidate.json", *rule)
            assert ran.code in codes, ran
