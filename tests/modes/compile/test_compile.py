import pytest

from checking import TRACED, patch, places, reasons, small_check
from graphparity import check


def test_real_inductor_passes_alone_and_inside_a_captured_graph():
    alone, captured = small_check(["compile", "compile+graph(sizes=[3])"], "tiny:llama,layers=1").checks
    assert alone.ok, alone
    counts = {name: count for name, count in alone.evidence["compile"].items() if name != "cached_graphs"}
    assert counts == {"steps": 18, "backend": "inductor", "graphs": 2, "graph_breaks": 0}
    assert captured.ok, captured
    assert (captured.evidence["compile"]["steps"], captured.evidence["graph"]["steps"]) == (18, 15)


@pytest.mark.long
@pytest.mark.parametrize(
    ("mode", "graphs"), [(TRACED, 4), (f"{TRACED}+graph", 5), ('compile(backend="eager", dynamic=False)', 6)]
)
def test_the_default_workload_needs_few_graphs(mode, graphs):
    result = check("tiny:llama,layers=1", mode)
    assert result.ok, result
    assert result.checks[0].evidence["compile"]["graphs"] <= graphs


def test_a_step_writes_only_to_tensors_whose_addresses_a_cuda_graph_may_keep():
    result = small_check('compile(backend="cuda_graph_doubles:static_writes_only")', "tiny:lfm2", steps=2)
    assert result.ok, result


def test_a_back_end_that_miscompiles_one_op_is_found_from_the_step_that_uses_it():
    result = small_check('compile(backend="user_code:wrong_decode_residual")')
    assert places(result) == [(request, step) for request in range(3) for step in range(1, 6)]


def test_the_reference_is_eager_even_when_a_factory_compiles_its_model():
    result = small_check(patch("fused_norm"), model="user_code:precompiled_llama", steps=1)
    assert places(result)[:1] == [(0, 0)], result


def test_hitting_the_recompile_limit_is_unverified():
    assert "recompile limit" in reasons(small_check(f"{patch('low_recompile_limit')}+{TRACED}"))


@pytest.mark.slow
def test_a_suppressed_error_is_unverified():
    mode = f'{patch("suppress_errors")}+compile(backend="user_code:broken_backend")'
    assert "fell back to eager: RuntimeError: unsupported op" in reasons(small_check(mode, steps=1))


def test_a_back_end_that_raises_is_unverified():
    assert "unsupported op" in reasons(small_check('compile(backend="user_code:broken_backend")'))


def test_compiling_only_the_edges_of_a_model_is_unverified():
    assert "the rest of the model ran eagerly" in reasons(small_check(f"{patch('disable_layers')}+{TRACED}"))


def test_dynamo_turned_off_by_the_environment_is_unverified():
    assert "TORCHDYNAMO_DISABLE=1" in reasons(small_check("compile", env={"TORCHDYNAMO_DISABLE": "1"}))


def test_a_missing_cpp_compiler_is_named():
    result = small_check("compile", env={"CXX": "/no/such/compiler"})
    assert "needs a C++ compiler" in reasons(result)
    assert result.checks[0].unavailable


@pytest.mark.slow
def test_a_twin_compiles_two_graphs_and_still_finds_a_fault_in_them():
    mode = 'compile(backend="eager")+graph(sizes=[1,4])'
    modes = [mode, 'inject("stale-compiled-constant")+compile(backend="eager")']
    half, twin, _, faulty = check(
        "tiny:llama,layers=1", modes, dtype="bfloat16", effort="quick", modules=False
    ).checks
    assert half.ok and twin.ok
    assert half.evidence["compile"]["graphs"] > twin.evidence["compile"]["graphs"] == 2
    assert faulty.verdict == "mismatch" and faulty.twin_of
