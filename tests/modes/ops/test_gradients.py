"""A backward is compared as a forward is, and a right one raises no alarm."""

import copy
import ctypes

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from graphparity import UsageError
from graphparity.ops import assert_op, check_op, tensors
from ordinary_ops import DTYPES, rms_norm


def trained(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype).requires_grad_()


def with_backward(forward, backward):
    """`backward` takes the upstream gradients, and then the inputs."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, *upstream):
            return backward(*upstream, *ctx.saved_tensors)

    return Fused.apply


def found(result):
    assert result.verdict != "unverified", result
    return [(finding.kind, finding.tensor) for finding in result.findings]


def product(x, w):
    return x * w


def raw(tensor, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(tensor.data_ptr()))


def one_too_many(g, x, w):
    out = torch.empty_like(w)
    raw(out, len(w) + 1)[:] = [*(g * x).sum(0).tolist(), 0]
    return g * w, out


def flat(g, x, w):
    return g.as_strided(g.shape, (g.shape[1], 1)) * w if g.stride(0) else g * w, (g * x).sum(0)


BACKWARDS = {
    "right": (lambda g, x, w: (g * w, (g * x).flip(0).sum(0)), []),
    "a little off": (lambda g, x, w: (g * w * 1.0001, (g * x).sum(0)), [("value", "gradient of x")]),
    "a row left out": (lambda g, x, w: (g * w, (g * x)[1:].sum(0)), [("value", "gradient of w")]),
    "None": (lambda g, x, w: (g * w, None), [("gradient", "gradient of w")]),
    "NaN": (lambda g, x, w: (g * w + (x - 1).sqrt() * 0, (g * x).sum(0)), [("non-finite", "gradient of x")]),
    "not zeroed": (
        lambda g, x, w: (g * w, torch.empty_like(w).add_((g * x).sum(0))),
        [("unwritten", "gradient of w")],
    ),
    "past the end": (one_too_many, [("out-of-bounds write", "gradient of w")]),
    "a saved input spoilt": (lambda g, x, w: (g * w, x.mul_(g).sum(0)), [("mutation", "x")]),
    "the upstream spoilt": (
        lambda g, x, w: (g * w, g.mul_(x).sum(0)),
        [("mutation", "upstream gradient of output")],
    ),
    "strides ignored": (flat, [("value", "gradient of x")]),
    "raises": (lambda g, x, w: (g.view(-1).view_as(x) * w, (g * x).sum(0)), [("exception", None)]),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_each_fault_of_a_backward_is_a_finding_of_its_kind(name):
    backward, expected = BACKWARDS[name]
    assert found(check_op(product, with_backward(product, backward), (trained(5, 7), trained(7)))) == expected


def test_a_backward_that_writes_to_an_expanded_upstream_gradient_is_caught():
    (finding,) = check_op(
        torch.exp, with_backward(torch.exp, lambda g, x: g.mul_(x.exp())), trained(9)
    ).findings
    assert finding.message.startswith("with an upstream gradient that is expanded")


def test_a_backward_that_reads_what_the_latest_forward_left_is_caught():
    workspace = {}

    def forward(x):
        workspace["result"] = x.exp()
        return x.exp()

    candidate = with_backward(forward, lambda g, x: g * workspace["result"])
    (finding,) = check_op(torch.exp, candidate, trained(9)).findings
    assert finding.message.startswith("with another forward before its backward")


def test_a_loss_whose_backward_ignores_the_upstream_gradient_is_caught():
    candidate = with_backward(torch.sum, lambda g, x: torch.ones_like(x))
    assert found(check_op(torch.sum, candidate, trained(9))) == [("value", "gradient of args[0]")]


def test_memory_that_is_reused_for_its_own_gradient_passes_with_a_note():
    result = assert_op(lambda x: x * x, with_backward(torch.square, lambda g, x: x.mul_(2 * g)), trained(9))
    assert "the backward overwrites x with a gradient" in str(result)

    def stashing(factor, declares=True):
        def forward(x):
            loss = x.square().sum()
            (x.detach() if declares else x.data).mul_(factor)
            return loss

        return with_backward(forward, lambda g, x: x * g * (2 / factor))

    assert "the forward overwrites x" in str(assert_op(lambda x: x.square().sum(), stashing(2), trained(9)))
    (finding,) = check_op(lambda x: x.square().sum(), stashing(2, declares=False), trained(9)).findings
    assert (finding.kind, "autograd is not told" in finding.message) == ("mutation", True)
    assert found(check_op(lambda x: x.square().sum(), stashing(3), trained(9))) == [("mutation", "x")]


def test_each_of_several_outputs_has_its_own_upstream_gradient():
    def both(x):
        return x.sin(), x.sum(), x.argmax()

    def check(backward):
        return found(check_op(both, with_backward(both, backward), trained(9)))

    assert check(lambda a, b, _, x: a * x.cos() + b) == []
    assert check(lambda a, b, _, x: a * x.cos()) == [("value", "gradient of x")]
    cut = check_op(both, lambda x: (x.sin(), x.sum().detach(), x.argmax()), trained(9))
    assert found(cut) == [("gradient", "output[1]")]


def test_a_forward_that_differs_only_in_training_is_caught():
    result = check_op(lambda x: x + 0, lambda x: x + torch.is_grad_enabled(), trained(4))
    assert found(result) == [("value", "output")]


def test_an_op_in_place_is_differentiated_through_the_input_that_it_writes():
    def step(x, y):
        x.mul_(y.exp())

    inputs = trained(4), trained(4, 1)[:, 0]
    assert assert_op(step, lambda x, y: step(x, y + 0), inputs).checks[0].evidence["gradients"]["of"] == [
        "x",
        "y",
    ]
    assert found(check_op(step, lambda x, y: step(x, y.detach()), inputs)) == [("gradient", "gradient of y")]


class Linear(torch.nn.Linear):
    factor = 1.0

    def forward(self, x):
        weight = with_backward(torch.clone, lambda g, _: g * self.factor)(self.weight)
        return (x[:, None] * weight).flip(-1).sum(-1) + self.bias


@pytest.mark.parametrize("factor", [1.0, 1.001])
def test_the_parameters_of_a_module_have_their_gradients_compared(factor):
    reference, candidate, x = torch.nn.Linear(70, 3), Linear(70, 3), trained(90, 70).detach()
    candidate.load_state_dict(reference.state_dict())
    candidate.factor = factor
    as_callable = check_op(reference, candidate, x)
    as_argument = check_op(
        lambda layer, x: F.linear(x, layer.weight, layer.bias), Linear.forward, (candidate, x)
    )
    assert found(as_callable) == [("value", "gradient of self.weight")] * (factor != 1)
    assert found(as_argument) == [("value", "gradient of layer.weight")] * (factor != 1)
    assert not as_callable.checks[0].notes and reference.weight.grad is candidate.weight.grad is None


def test_a_module_s_parameter_that_the_candidate_lacks_is_noted_unless_gradients_are_demanded():
    layer = torch.nn.Linear(7, 3)
    frozen = copy.deepcopy(layer).requires_grad_(False)
    assert "not compared: the gradient of self.bias" in str(assert_op(layer, frozen, trained(2, 7)))
    assert not check_op(layer, frozen, trained(2, 7), gradients=True).ok


@torch.library.custom_op("graphparity_tests::forward_only", mutates_args=())
def forward_only(x: torch.Tensor) -> torch.Tensor:
    return x.exp()


class ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.exp()


@pytest.mark.parametrize(
    "candidate",
    [
        lambda x: x.detach().exp(),
        lambda x: torch.from_numpy(np.exp(x.numpy())),
        lambda x: torch.exp(x, out=torch.empty_like(x)),
        forward_only,
        ForwardOnly.apply,
    ],
)
def test_a_candidate_with_no_backward_is_unverified_unless_one_is_demanded_or_waived(candidate):
    (cut,) = check_op(torch.exp, candidate, trained(4), opcheck=False).checks
    assert cut.verdict == "unverified" and "the candidate has no backward" in cut.reasons[0]
    assert_op(torch.exp, candidate, trained(4), opcheck=False, gradients=False)
    assert found(check_op(torch.exp, candidate, trained(4), opcheck=False, gradients=True)) == [
        ("gradient", None)
    ]


def test_the_option_turns_gradients_on_for_plain_inputs_and_off_for_any():
    wrong, x = with_backward(torch.exp, lambda g, x: g), trained(4)
    assert check_op(torch.exp, wrong, x.detach()).ok
    assert check_op(torch.exp, wrong, x.detach(), gradients=True).verdict == "mismatch"
    assert check_op(torch.exp, wrong, x, gradients=False).ok
    assert check_op(torch.argmax, lambda x: x.argmax(), x, gradients=True).verdict == "unverified"
    with pytest.raises(UsageError, match="needs a float input"):
        check_op(torch.neg, lambda x: -x, torch.arange(3), gradients=True)


def test_gradients_that_are_all_nan_prove_nothing():
    def root(x):
        return torch.where(x > 9, (x - 9).sqrt(), x)

    assert (
        "gradient of x is all NaN" in check_op(root, lambda x: root(x + 0), trained(4)).checks[0].reasons[0]
    )


def test_a_search_shrinks_a_wrong_gradient_and_the_saved_inputs_show_it_again(tmp_path):
    wrong, path = with_backward(torch.exp, lambda g, x: g), tmp_path / "inputs.safetensors"
    strategy = tensors(3, low=1, high=2, layouts=["contiguous"]).map(lambda x: x.requires_grad_())
    assert check_op(torch.exp, wrong, (strategy,), examples=3, save=path).verdict == "mismatch"
    assert check_op(torch.exp, wrong, path).verdict == "mismatch"


def norm_backward(g, x, weight, accumulator=torch.float32):
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    normed, inner = x.float() * scale, g.float() * weight.float()
    total = torch.zeros(len(weight), dtype=accumulator)
    for rows in (g.float() * normed).split(8):
        total = (total + rows.sum(0)).to(accumulator)
    return (scale * (inner - normed * (inner * normed).mean(-1, keepdim=True))).to(x.dtype), total.to(x.dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_fused_backward_passes_in_each_dtype_unless_it_sums_in_half_precision(dtype):
    inputs = trained(256, 64, dtype=dtype), trained(64, dtype=dtype)
    assert_op(rms_norm, with_backward(rms_norm, norm_backward), inputs)
    lossy = with_backward(rms_norm, lambda *saved: norm_backward(*saved, torch.bfloat16))
    assert [tensor for _, tensor in found(check_op(rms_norm, lossy, inputs))] == ["gradient of weight"]


def test_inputs_that_neither_the_reference_nor_its_compiled_form_can_differentiate_get_a_note():
    def norm(x, mean, variance):
        return F.batch_norm(x, mean, variance)

    inputs = trained(5, 7), trained(7), torch.ones(7)
    assert "gradients were not compared" in str(assert_op(norm, 'compile(backend="eager")', inputs))


def halving_backend(graph, inputs):
    def halve(x):
        return with_backward(torch.clone, lambda g, _: g / 2)(x)

    return lambda *arguments: tuple(map(halve, graph(*arguments)))


def test_a_compiler_s_backward_is_compared_and_replayed():
    def function(x, w):
        return (x * w).softmax(-1)

    inputs = trained(5, 7), trained(7)
    result = assert_op(function, 'compile(backend="aot_eager")+graph', inputs)
    assert result.checks[0].evidence["gradients"]["of"] == ["x", "w"]
    wrong = check_op(function, f'compile(backend="{__name__}:halving_backend")', inputs)
    assert found(wrong) == [("value", "gradient of x"), ("value", "gradient of w")]
