"""TF32 is off unless the candidate turns it on, and provenance says which."""

from functools import partial

import torch

from gpu.suite import DEVICE, MARKS, ON_GPU, checking, given, patch, unrehearsed
from graphparity import check
from graphparity_modes.machine.precision import exact_precision

pytestmark = MARKS


@given(checking("graph", env={"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}))
def test_float32_is_float32_even_where_the_environment_asks_for_tf32(outcome):
    (found,) = outcome.assert_ok().checks
    assert found.noise.levels["spread"].rms < 2e-5
    assert found.provenance.get("tf32") is (False if ON_GPU else None)


@unrehearsed
@given(checking("graph", dtype="bfloat16"))
def test_each_side_s_switches_are_recorded_and_the_oracle_s_are_all_off(outcome):
    provenance = outcome.checks[0].provenance
    assert provenance["precision"] == provenance["reference_precision"]
    assert provenance["precision"]["bf16_reduced_precision_reduction"]
    assert not any(value is True for value in provenance["oracle_precision"].values())


@unrehearsed
@given(partial(check, "tiny:llama", patch("turns_tf32_on"), device=DEVICE, effort="quick"))
def test_a_patch_that_turns_tf32_on_is_a_mismatch_and_is_recorded(outcome):
    assert outcome.verdict == "mismatch", outcome
    assert outcome.checks[0].provenance["precision"]["matmul_tf32"]


def test_exact_precision_takes_tf32_out_of_a_matmul_and_puts_it_back(request):
    def error():
        return ((x @ x).double() - x.double() @ x.double()).abs().max().item()

    x = torch.randn(512, 512, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with exact_precision():
        assert error() < 1e-3
    assert (error() > 1e-3) is (ON_GPU and torch.cuda.get_device_capability() >= (8, 0))
