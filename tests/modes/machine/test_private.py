"""Each private torch API still does what graphparity_modes/private.py takes it to do."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch

from graphparity_modes.machine import private

aten = torch.ops.aten
X = torch.ones(3)


@torch.library.custom_op("graphparity_tests::private_double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


class Log(private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        if private.is_library_operator(func):
            with self:
                return private.call_body(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def _borrowed():
    with private.borrowed_dynamo():
        yield


def counting(graphs):
    return lambda graph, inputs: graphs.append(graph) or graph


def failing(graph, inputs):
    raise NotImplementedError


def test_every_public_name_of_the_module_is_used_here():
    tree = ast.parse(Path(private.__file__).read_text())
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    tested = set(re.findall(r"private\.(\w+)", Path(__file__).read_text()))
    assert [name for name in names if not name.startswith("_") and name not in tested] == []


def test_a_nest_is_flattened_and_rebuilt():
    leaves, structure = private.flatten({"a": (1, [2])})
    assert private.unflatten([leaf + 1 for leaf in leaves], structure) == {"a": (2, [3])}


def test_a_dispatch_mode_is_listed_sees_calls_and_can_be_suspended():
    with Log() as log:
        assert private.active_dispatch_modes() == [log]
        with private.without_dispatch_modes():
            X.cos()
        X.sin()
    assert log.seen == [aten.sin.default]


def test_dynamo_still_compiles_under_a_dispatch_mode():
    graphs = []
    with Log():
        torch.compile(lambda x: x + 1, backend=counting(graphs))(X)
    assert len(graphs) == 1


def test_operators_are_recognised_and_their_schemas_read():
    operator = private.operator_of(double)
    assert operator is private.operator_of(torch.ops.graphparity_tests.private_double)
    assert private.operator_of(torch.sin) is None
    assert private.is_operator(operator) and not private.is_operator(aten.sin)
    assert private.is_library_operator(operator) and not private.is_library_operator(aten.sin.default)
    assert private.parameter_names(aten.add_.Tensor) == ["self", "other", "alpha"]
    assert private.written_parameters(aten.add.out) == {"out"}
    assert private.writes_arguments(aten.add_.Tensor) and not private.writes_arguments(aten.add.Tensor)


def test_a_mode_sees_inside_a_library_op():
    with Log() as log:
        output = double(X)
    assert (log.seen, output.tolist()) == ([private.operator_of(double), aten.mul.Tensor], [2, 2, 2])


def test_a_missing_fake_implementation_is_recognised():
    (error,) = torch.library.opcheck(
        double, (X,), test_utils="test_faketensor", raise_exception=False
    ).values()
    assert private.lacks_fake_implementation(error)
    assert not private.lacks_fake_implementation(RuntimeError("sizes differ"))


def test_a_view_knows_its_base():
    assert private.base_of(X[1:][1:]) is X and private.base_of(X) is None


def test_an_address_can_be_kept():
    tensor = torch.ones(1)
    private.keep_address(tensor)
    assert tensor._dynamo_static_input_type == "unguarded"


def test_back_ends_are_listed_and_configured_as_torch_compile_does():
    assert {"inductor", "eager", "aot_eager"} <= set(private.backend_names())
    assert private.configured_backend("inductor", None, {"max_autotune": True}, None).config["max_autotune"]
    with pytest.raises(RuntimeError, match="known options"):
        private.configured_backend("inductor", None, {"no_such_option": 1}, None)
    assert torch.compile(torch.neg, backend=private.configured_backend("eager", None, None, None))(X)[0] == -1


def test_inductor_s_generated_code_can_be_intercepted():
    assert private.cpp_compiler_works()
    compiled, calls = torch.compile(lambda x: x + 1), []
    compiled(X)
    with private.inductor_calls_through(lambda run, *arguments: calls.append(1) or run(*arguments)):
        assert compiled(X).tolist() == [2, 2, 2]
    assert calls == [1]


def test_a_missing_cpp_compiler_is_noticed():
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        assert not private.cpp_compiler_works()


def test_the_cpp_compiler_is_readied_with_no_kernel_built_and_a_first_graph_is_noticed(monkeypatch, tmp_path):
    from torch._inductor import codecache

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    headers, precompile = [], codecache._precompile_header
    monkeypatch.setattr(
        codecache, "_precompile_header", lambda *a, **k: headers.append(precompile(*a, **k)) or headers[-1]
    )
    private.machine_survey()()
    private.ready_cpp_compiler()
    assert not private.has_compiled_before() and not list(tmp_path.rglob("*.main.so"))
    torch.compile(lambda x: x.cos() + 3)(X)
    assert private.has_compiled_before() and list(tmp_path.rglob("*.main.so"))
    assert len(headers) == 2 and headers[0] == headers[1]


def test_the_recompile_limit_is_raised_unless_the_user_set_it():
    def limit_after(setting):
        delattr(torch._dynamo.config, "recompile_limit")  # back to never having been set
        torch._dynamo.config._config["recompile_limit"].hide = False
        if setting:
            torch._dynamo.config.recompile_limit = setting
        private.raise_recompile_limit()
        return torch._dynamo.config.recompile_limit

    with torch._dynamo.config.patch(recompile_limit=8):
        assert (limit_after(None), limit_after(3)) == (64, 3)


def test_graph_breaks_and_the_recompile_limit_are_counted():
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x + 1

    compiled = torch.compile(broken, backend="eager", dynamic=False)
    compiled(X)
    assert (private.graph_breaks(), private.hit_recompile_limit()) == (1, False)
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled(torch.ones(4))
    assert private.hit_recompile_limit()


def test_skipped_cuda_graphs_are_counted():
    from torch._inductor.cudagraph_utils import log_cudagraph_skip_and_bump_counter

    log_cudagraph_skip_and_bump_counter("a test")
    assert private.skipped_cuda_graphs() == 1


def test_inductor_says_whether_it_would_make_cuda_graphs():
    modes = [None, "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
    assert [private.inductor_makes_cuda_graphs(mode, {}) for mode in modes] == [False, True, True, False]
    assert private.inductor_makes_cuda_graphs(None, {"triton.cudagraphs": True})
    with torch._inductor.config.patch({"triton.cudagraphs": True}):
        assert private.inductor_makes_cuda_graphs(None, {})
        assert not private.inductor_makes_cuda_graphs(None, {"triton.cudagraphs": False})


def test_a_compiler_s_failure_is_told_from_the_code_s_own():
    with pytest.raises(Exception, match="NotImplementedError") as raised:
        torch.compile(lambda x: x + 1, backend=failing)(X)
    assert private.is_compiler_error(raised.value) and not private.is_compiler_error(ValueError())
    assert private.is_dynamo_signal(torch._dynamo.exc.RestartAnalysis())
    assert not private.is_dynamo_signal(raised.value)


def test_a_suppressed_error_is_heard():
    heard = []
    with torch._dynamo.config.patch(suppress_errors=True), private.on_suppressed_error(heard.append):
        torch.compile(lambda x: x + 1, backend=failing)(X)
    assert heard[0].startswith("WON'T CONVERT <lambda> ")


def test_a_borrowed_dynamo_forgets_its_graphs_and_which_sizes_varied():
    def function(x):
        return x + 1

    graphs = []
    backend = counting(graphs)
    for size in (3, 3, 4):
        with private.borrowed_dynamo():
            torch.compile(function, backend=backend)(torch.ones(size))
    assert [len(graph.graph.find_nodes(op="placeholder")) for graph in graphs] == [1, 1, 1]


def test_a_process_group_counts_its_collectives(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        before = private.collectives_so_far()
        torch.distributed.all_reduce(torch.ones(1))
        assert private.collectives_so_far() == before + 1
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_an_aot_package_is_saved_and_loaded(tmp_path):
    private.save_aot_package(torch.export.export(torch.nn.ReLU(), (X,)), str(tmp_path / "relu.pt2"))
    assert private.load_aot_package(str(tmp_path / "relu.pt2"))(-X).tolist() == [0, 0, 0]


def test_inductor_s_settings_follow_torch_compile_s_options():
    with private.inductor_settings(None, {"max_autotune": True}):
        assert torch._inductor.config.max_autotune
    assert not torch._inductor.config.max_autotune


def test_the_bisector_blames_the_first_back_end_that_fails():
    verdicts = iter([True, False])
    assert private.bisect_compiler(lambda: next(verdicts)) == ("aot_eager", None, None)


def test_a_miss_in_the_compile_cache_is_told_before_inductor_starts(tmp_path, monkeypatch):
    class Told(BaseException):
        pass

    def tell():
        raise Told

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with private.on_compile_cache_miss(tell), pytest.raises(Told):
        torch.compile(lambda x: x.sin() + 1)(X)


def test_a_fork_gets_a_new_pool_of_compile_threads():
    from torch._inductor import async_compile, config

    with config.patch(compile_threads=2):
        inherited = async_compile.AsyncCompile.pool()
        private.forget_compile_threads()
        assert async_compile.AsyncCompile.pool() is not inherited


def test_a_composite_operator_is_called_as_the_operators_that_it_is_made_of():
    assert private.is_composite(aten.linear.default)
    assert not private.is_composite(aten.mm.default)
    with torch.inference_mode(), Log() as log:
        private.call_composite(aten.linear.default, (torch.ones(2, 3), torch.ones(4, 3)), {})
    assert aten.linear.default not in log.seen
    assert {aten.matmul.default, aten.mm.default} & set(log.seen)


def test_a_module_is_called_through_one_function_and_keeps_its_buffers_in_one_table():
    module, callers = torch.nn.BatchNorm1d(3), []
    module.forward = lambda: callers.append(inspect.currentframe().f_back.f_code)
    module()
    assert callers == [private.module_call_code()]
    assert private.buffers_of(module)["running_mean"] is module.running_mean


def test_compiling_can_be_claimed_and_real_graphs_are_counted():
    with private.claiming_to_compile():
        assert torch.compiler.is_compiling()
    assert not torch.compiler.is_compiling()
    before = private.graphs_compiled()
    torch.compile(lambda x: x + 3, backend="eager")(X)
    assert private.graphs_compiled() == before + 1


def test_a_custom_op_looks_its_body_up_at_each_call(monkeypatch):
    monkeypatch.setitem(private.custom_op_bodies(double), None, lambda x: x * 3)
    assert torch.ops.graphparity_tests.private_double(X).tolist() == [3, 3, 3]
    assert private.custom_op_bodies(torch.relu) == {}


def test_a_write_in_place_raises_a_tensor_s_version_and_one_through_data_does_not():
    x = torch.ones(3)
    x.data.mul_(2)
    assert (private.version_of(x), private.version_of(x.mul_(2))) == (0, 1)


def test_the_compilers_caches_are_off_for_a_while(monkeypatch):
    from torch._inductor import config

    monkeypatch.delenv("TORCHINDUCTOR_FX_GRAPH_CACHE", raising=False)
    with config.patch(fx_graph_cache=True):
        with private.uncached_compilers():
            assert not config.fx_graph_cache
        assert config.fx_graph_cache


@pytest.mark.slow
def test_a_graph_that_comes_from_inductor_s_cache_is_counted():
    from torch._inductor import config

    with config.patch(fx_graph_cache=True):
        for _ in range(2):
            torch.compiler.reset()
            torch.compile(lambda x: x.sin() + 1)(X)
    assert private.graphs_from_cache()
