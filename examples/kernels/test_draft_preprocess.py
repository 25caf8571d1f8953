import pytest
from draft_preprocess import fused_preprocess, make_inputs, preprocess

from graphparity.ops import assert_op


@pytest.mark.parametrize("drop_first_token", [False, True])
@pytest.mark.parametrize("prefill_elsewhere", [False, True])
def test_the_kernel_updates_every_buffer_as_its_reference_does(drop_first_token, prefill_elsewhere):
    options = {"drop_first_token": drop_first_token, "prefill_elsewhere": prefill_elsewhere}
    assert_op(
        preprocess,
        fused_preprocess,
        make_inputs(batch=10),
        {"max_draft_tokens": 3, **options},
        on_host="anyone_running",
        replay_inputs=make_inputs(batch=10, seed=1),
    )
