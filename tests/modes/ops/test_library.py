import pytest
import torch

from graphparity.ops import check_op

X = torch.linspace(-1, 1, 6)


def register(name, body, fake=torch.empty_like):
    op = torch.library.custom_op(
        f"graphparity_tests::{name}", body, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    if fake:
        op.register_fake(lambda x: fake(x))
    return op


@pytest.mark.parametrize("spelling", ["definition", "packet", "wrapper"])
def test_opcheck_runs_however_the_op_is_reached(spelling):
    op = register(f"wrong_fake_{spelling}", lambda x: x.sin(), fake=lambda x: x.new_empty(2))
    packet = getattr(torch.ops.graphparity_tests, f"wrong_fake_{spelling}")
    candidate = {"definition": op, "packet": packet, "wrapper": lambda x: packet(x) + 0}[spelling]
    (finding,) = check_op(torch.sin, candidate, (X,)).findings
    assert finding.kind == "opcheck"
    assert "test_faketensor" in finding.message
    assert check_op(torch.sin, candidate, (X,), opcheck=False).ok


def test_a_right_op_passes_opcheck_and_replays_even_with_nan_and_its_own_host_reads():
    op = register("right", lambda x: x.log() + 0 * x.sum().item())
    for x, tests in ((X.exp(), 3), (X, 2)):
        result = check_op(torch.log, op, (x,))
        assert result.ok, result
        evidence = result.checks[0].evidence
        assert evidence["opcheck"] == {"graphparity_tests.right.default": f"passed {tests} tests"}
        assert evidence["graph"]["replays"] == 2


def test_an_undeclared_mutation_fails_opcheck_though_both_sides_agree():
    def body(x):
        return x.add_(1) * 2

    (finding,) = check_op(body, register("undeclared", body), (X,)).findings
    assert "test_schema" in finding.message


def test_a_missing_fake_implementation_is_a_note():
    result = check_op(torch.sin, register("no_fake", lambda x: x.sin(), fake=None), (X,))
    assert result.ok, result
    assert "has no fake implementation" in str(result)


def test_what_an_op_allocates_inside_itself_is_poisoned():
    op = register("dirty", lambda x: torch.empty_like(x).add_(x))
    assert [finding.kind for finding in check_op(torch.clone, op, (X,)).findings] == ["unwritten"]
