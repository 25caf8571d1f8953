"""The switches exist on every build of torch. tests/gpu shows what they do to a GPU's numbers."""

import pytest
import torch

from graphparity.base.dotted import Named
from graphparity.workers.worker import Worker
from graphparity_modes.machine.precision import exact_precision, precision_now

EXACT = {
    "matmul_tf32": False,
    "conv_tf32": False,
    "rnn_tf32": False,
    "fp16_reduced_precision_reduction": False,
    "bf16_reduced_precision_reduction": False,
    "fp16_accumulation": False,
    "math_attention_in_half": False,
    "triton_dot": "ieee",
}


@pytest.mark.parametrize("interface", ["older", "newer"])
def test_a_worker_is_made_exact_whichever_interface_made_it_coarse(interface):
    with Worker("a side", timeout=60) as worker:
        worker.call(Named(f"precision_doubles:coarse_by_the_{interface}_interface"))
        coarse = worker.call(Named("graphparity_modes.machine.precision:precision_now"))
        assert [name for name in EXACT if coarse[name] == EXACT[name]] == []
        inside, after = worker.call(Named("precision_doubles:inside_and_after_exact_precision"))
        assert (inside, after) == (EXACT | {"triton_dot": "tf32x3"}, coarse)
        worker.call(Named("graphparity_modes.machine.precision:settle_precision"), True)
        assert worker.call(Named("graphparity_modes.machine.precision:precision_now")) == EXACT
        assert worker.call(Named("precision_doubles:read_the_older_interface")) == (False, False, "highest")


def test_any_other_side_has_no_tf32_and_reduces_as_torch_does_by_default():
    with Worker("a side", timeout=60) as worker:
        default = worker.call(Named("graphparity_modes.machine.precision:precision_now"))
        worker.call(Named("precision_doubles:coarse_by_the_older_interface"))
        worker.call(Named("graphparity_modes.machine.precision:settle_precision"), False)
        settled = worker.call(Named("graphparity_modes.machine.precision:precision_now"))
    assert settled == default | {"conv_tf32": False, "rnn_tf32": False, "triton_dot": "tf32x3"}


def test_a_caller_can_read_the_older_interface_inside_and_after_exact_precision():
    before = precision_now()
    with exact_precision():
        assert not torch.backends.cudnn.allow_tf32
    assert (torch.backends.cudnn.allow_tf32, precision_now()) == (True, before)
