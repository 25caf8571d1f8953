from pathlib import Path

import pytest

from graphparity import check
from graphparity.checks.api import make_case
from graphparity.flow.own_code import names_own_code

LOWERING = """
import torch
from torch._inductor import lowering
from torch._inductor.virtualized import ops

def install(model):
    def rsqrt(x):
        return ops.truediv(ops.constant({}, torch.float32), ops.sqrt(x))

    lowering.register_lowering(torch.ops.aten.rsqrt.default)(lowering.make_pointwise(rsqrt))
"""
ONE_GRAPH = {"prompts": ["The sea"], "steps": 1}


@pytest.mark.slow
def test_an_edited_lowering_is_judged_and_not_the_graph_in_inductor_s_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mode = 'patch("lowered:install", waive_evidence=True)+compile'
    for numerator, verdict in (("1.0", "pass"), ("1.50", "mismatch")):
        Path("lowered.py").write_text(LOWERING.format(numerator))
        assert check("tiny:llama,layers=1", mode, **ONE_GRAPH).verdict == verdict


@pytest.mark.long
def test_with_no_code_of_the_user_s_the_second_run_takes_its_graph_from_the_cache():
    runs = (
        check("tiny:llama,layers=1", "compile", **ONE_GRAPH, cache=cache) for cache in (None, None, False)
    )
    _, warm, uncached = (each.assert_ok().checks[0].evidence["compile"] for each in runs)
    assert (warm["cached_graphs"], "cached_graphs" in uncached) == (warm["graphs"], False)


@pytest.mark.parametrize(
    ("model", "mode", "is_own"),
    [
        ("tiny:llama", 'compile(mode="max-autotune")+graph+draft(model="tiny:llama")', False),
        ("org/model", 'generate(cache_implementation="static")', False),
        ("tiny:llama", 'compile(backend="pkg:fn")', True),
        ("tiny:llama", 'compile(backend="registered_by_a_plugin")', True),
        ("tiny:llama", 'generate(cache_implementation="static", compile_config={"backend": "other"})', True),
        ("pkg:factory", "compile", True),
    ],
)
def test_the_user_s_code_is_known_wherever_it_is_named(model, mode, is_own):
    case = make_case(model, mode)
    assert names_own_code(case, case.modes[0]) == is_own
