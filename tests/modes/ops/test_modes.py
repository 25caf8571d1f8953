"""A mode spec as the candidate."""

import gc
import importlib
import itertools
import random
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from graphparity import Verdict
from graphparity.ops import check_op
from ordinary_ops import DTYPES, OPS, make_op

TRACED = 'compile(backend="aot_eager")'
X = torch.linspace(-2, 2, 12).view(3, 4)

MISCOMPILES = {
    "argmax_after_transpose": ("value", "output[0]"),
    "attention_softmax_axis": ("value", "output"),
    "int8_bmm_dtype": ("dtype", "output"),
    "scatter_copyback_alias": ("aliasing", "output"),
    "snapshot_then_update": ("mutation", "args[0]"),
    "times_zero_drops_nan": ("non-finite", "output"),
}


def drops_the_last_op(graph, inputs):
    *_, last, output = graph.graph.nodes
    output.replace_input_with(last, last.args[0])
    graph.recompile()
    return graph


def fails(graph, inputs):
    raise NotImplementedError("no lowering")


def raises_when_run(graph, inputs):
    return lambda *arguments: 1 / 0


@pytest.fixture(autouse=True)
def _backends(monkeypatch):
    monkeypatch.setitem(sys.modules, "op_backends", sys.modules[__name__])


def is_miscompiled(module):
    """Asked of torch directly, so that a check that misses a fault cannot pass for a torch that fixed it."""

    def behaviour(function):
        inputs = module.make_inputs()
        with torch.no_grad():
            output = function(*inputs)
        outputs = output if isinstance(output, tuple) else (output,)
        return outputs, inputs, [x.data_ptr() == y.data_ptr() for x in outputs for y in inputs]

    try:
        actual = behaviour(torch.compile(module.fn))
        torch.testing.assert_close(actual, behaviour(module.fn), equal_nan=True, atol=1e-4, rtol=1e-4)
    except AssertionError:
        return True
    return False


@pytest.mark.parametrize("name", MISCOMPILES)
def test_each_real_inductor_fault_is_caught_and_its_kind_named(name):
    module = importlib.import_module(f"miscompiles.{name}")
    result = check_op(module.fn, "compile", module.make_inputs())
    if result.ok and not is_miscompiled(module):
        pytest.skip(f"torch {torch.__version__} has fixed {module.__doc__.partition(':')[0]}")
    assert result.verdict is Verdict.MISMATCH, result
    assert (result.findings[0].kind, result.findings[0].tensor) == MISCOMPILES[name], result


class Scaler:
    def swap(self, first, second, scale=2, *, shift=1):
        return second * scale - first + shift


GRAPHS = []


def notes_the_graph(graph, inputs):
    GRAPHS.append(graph.code)
    return graph


@pytest.mark.parametrize("function", [lambda *args: args[1].sin() - args[0], Scaler().swap])
def test_the_back_end_gets_the_graph_that_torch_compile_would_give_it(function):
    GRAPHS.clear()
    assert check_op(function, 'compile(backend="op_backends:notes_the_graph")', (X, X + 1)).ok
    torch.compile(function, backend=notes_the_graph)(X, X + 1)
    assert len(GRAPHS) > 1 and len(set(GRAPHS)) == 1


def test_a_function_that_inductor_gets_right_is_not_taken_for_a_miscompile():
    assert not is_miscompiled(SimpleNamespace(fn=lambda x: x.T, make_inputs=lambda: (X.clone(),)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(random.Random(0).sample(sorted(OPS), 24), itertools.cycle(DTYPES))), ids=str
)
def test_ordinary_functions_raise_no_alarm_under_inductor(name, dtype):
    function, inputs = make_op(name, dtype)
    result = check_op(function, "compile", inputs)
    assert result.ok, result


@pytest.mark.parametrize("mode", [TRACED, "graph", f"{TRACED}+graph", "export", "export+graph"])
def test_a_closure_passes_under_each_mode_with_evidence(mode):
    weight = torch.eye(4)
    result = check_op(lambda x, *, by: {"y": x.mul_(by) @ weight}, mode, (X,), {"by": 3})
    assert result.ok, result
    assert {part.partition("(")[0] for part in mode.split("+")} <= result.checks[0].evidence.keys()


def test_a_back_end_that_computes_something_else_is_a_mismatch():
    result = check_op(lambda x: x.sin().abs(), 'compile(backend="op_backends:drops_the_last_op")', (X,))
    assert [finding.kind for finding in result.findings] == ["value"]


def test_compiled_code_that_raises_is_an_exception_on_one_side():
    result = check_op(torch.sin, 'compile(backend="op_backends:raises_when_run")', (X,))
    assert [finding.kind for finding in result.findings] == ["exception"]


def test_a_compile_that_fails_or_falls_back_to_eager_is_unverified():
    failing = 'compile(backend="op_backends:fails")'
    with torch._dynamo.config.patch(suppress_errors=True):
        suppressed = check_op(torch.sin, failing, (X,))
    with torch.compiler.set_stance("force_eager"):
        switched_off = check_op(torch.sin, TRACED, (X,))
    for result, words in [
        (check_op(torch.sin, failing, (X,)), "no lowering"),
        (suppressed, "fell back to eager"),
        (switched_off, "never ran"),
        (check_op(torch.compiler.disable(lambda x: x.sin()), TRACED, (X,)), "never ran"),
        (check_op(lambda x: x + 1 if x.sum() > 0 else x - 1, "export", (X,)), "did not compile"),
    ]:
        assert result.verdict is Verdict.UNVERIFIED, result
        assert words in str(result)


def test_graph_catches_a_host_read_a_frozen_value_and_a_path_that_only_capture_takes():
    def scaled(x, by):
        return x * by.item()

    def two_faced(x):
        return x * (2 if torch.cuda.is_current_stream_capturing() else 3)

    inputs = X, torch.tensor(3.0)
    assert "cannot be captured" in check_op(scaled, "graph", inputs).findings[0].message
    assert "with new values" in check_op(scaled, "graph", inputs, on_host="by").findings[0].message
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False):
        assert "with the same values" in check_op(two_faced, "graph", (X,)).findings[0].message


def test_a_callable_that_the_user_compiled_is_replayed_rightly():
    def function(x):
        return (x + 1) @ x.T

    result = check_op(function, torch.compile(function), (X,))
    assert result.ok, result
    assert result.checks[0].evidence["graph"]["replays"] == 2


def test_one_function_can_be_checked_more_often_than_dynamo_would_recompile_it():
    def with_a_break(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    for size in range(2, 14):
        result = check_op(with_a_break, 'compile(backend="eager", dynamic=False)', (torch.ones(size),))
        assert result.ok, result
        assert result.checks[0].evidence["compile"]["graphs"] == 2


def test_the_caller_s_process_is_left_as_it_was():
    compiled = []
    theirs = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: compiled.append(graph) or graph)
    theirs(X)

    def state():
        counters = {group: dict(counts) for group, counts in torch._dynamo.utils.counters.items() if counts}
        torch_state = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_rng_state().tolist()
        return (
            torch_state,
            torch._dynamo.config.recompile_limit,
            counters,
            gc.isenabled(),
            gc.get_freeze_count(),
        )

    before = state()
    assert check_op(lambda x: torch.dropout(x, 0.5, True), f"{TRACED}+graph", (X,)).ok
    assert not check_op(torch.sin, torch.cos, (X,)).ok
    assert state() == before
    theirs(X)
    assert len(compiled) == 1


def test_a_check_works_inside_inference_mode():
    with torch.inference_mode():
        assert check_op(lambda x: x.add_(1), TRACED, (X.clone(),)).ok
        assert torch.is_inference_mode_enabled()
