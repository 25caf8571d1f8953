import os
import shutil

import pytest

from checking import PROMPTS
from graphparity.base.dotted import Named
from graphparity.case import Case
from graphparity.checks.api import make_case
from graphparity.runner import RunSpec
from graphparity.workers.worker import Worker

MODEL = "tiny:llama,layers=1"


def compile_and_count(case, helpers_hang):
    """In a worker. What Inductor's cache did for the candidate, and the tokens that came out."""
    import time

    import torch

    from graphparity.workloads.build import build_workload
    from graphparity_modes.compile import ahead
    from graphparity_modes.inprocess.runner import ModelRunner

    ahead._PATIENCE = 0 if helpers_hang else 100
    ahead.own_share = lambda free, threads: 2**40
    if helpers_hang:
        ahead.CompileAhead._compile_in_helper = lambda *arguments: time.sleep(3600)
    torch.set_num_threads(2)
    runner = ModelRunner(RunSpec(case, case.modes[0]))
    torch.ones(2**20).exp()  # starts OpenMP's threads, which a fork does not inherit
    trace = runner.run(build_workload(case, case.modes[0].traits, runner.facts, runner.encode), None)
    counts = torch._dynamo.utils.counters["aot_autograd"]
    return counts["autograd_cache_miss"], counts["autograd_cache_hit"], trace.tokens.tolist(), os.getpid()


@pytest.mark.long
def test_the_next_graph_is_compiled_ahead_and_a_helper_that_hangs_changes_nothing(tmp_path):
    case = make_case(MODEL, "compile", prompts=PROMPTS, steps=3)

    def run(helpers_hang):
        env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "2"}
        # This module is code of the user's, which would turn the caches off.
        env |= {"TORCHINDUCTOR_FX_GRAPH_CACHE": "1", "TORCHINDUCTOR_AUTOGRAD_CACHE": "1"}
        for graphs in ("aotautograd", "fxgraph"):  # the built kernels stay, to save time
            shutil.rmtree(tmp_path / graphs, ignore_errors=True)
        with Worker("the candidate", timeout=600, env=env) as worker:
            found = worker.call(Named("modes.compile.test_ahead:compile_and_count"), case, helpers_hang)
            assert worker.call(Named("os:getpid")) == found[-1]
        return found[:-1]

    (misses, hits, tokens), unaided = run(False), run(True)
    assert (misses, hits) == (1, 1)
    assert unaided == (2, 0, tokens)


@pytest.mark.parametrize(("sides", "cache_gib", "count"), [(1, 0, 3), (4, 0, 2), (1, 6, 2), (4, 6, 0)])
def test_helpers_leave_room_for_the_other_sides_and_count_the_kv_cache(monkeypatch, sides, cache_gib, count):
    import torch

    from graphparity_modes.compile import ahead
    from graphparity_modes.inprocess.site import Site

    monkeypatch.setattr(ahead, "own_share", lambda free, threads: 16 * 2**30)
    monkeypatch.setenv("GRAPHPARITY_AT_ONCE", "8")
    case = Case.build(model=MODEL, modes=[f"graph(sizes=[{size}])" for size in range(1, sides)])
    site = Site(torch.device("cpu"), RunSpec(case, case.reference))
    cache = torch.empty(cache_gib * 2**30, dtype=torch.uint8, device="meta")
    assert ahead.helper_count(site, [cache, 7]) == count


@pytest.mark.parametrize(
    ("model", "mode", "forks"),
    [
        (MODEL, "compile+graph", True),
        (MODEL, 'compile+patch("user_code:attention_scale")', False),
        (MODEL, "compile+tp", False),
        ("user_code:llama", "compile", False),
    ],
)
def test_a_run_with_a_users_code_or_other_ranks_is_never_forked(model, mode, forks):
    from graphparity_modes.compile.ahead import _may_fork

    case = make_case(model, mode)
    assert _may_fork(RunSpec(case, case.modes[0])) is forks
