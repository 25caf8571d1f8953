import pytest
import torch
from transformers import masking_utils

from graphparity_modes.models.layers import eager_mask, make_eager_mask_capturable

SIZES = {"batch_size": 2, "q_length": 2, "kv_length": 4, "q_offset": 2, "allow_is_causal_skip": True}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_mask_is_that_of_transformers(dtype):
    padding = torch.tensor([[False, True, True, True], [True] * 4])
    ours, theirs = (
        make(**SIZES, attention_mask=padding, dtype=dtype) for make in (eager_mask, masking_utils.eager_mask)
    )
    assert ours.dtype == dtype and torch.equal(ours, theirs)


def test_the_mask_that_models_get_copies_nothing_from_the_host(monkeypatch):
    functions = masking_utils.AttentionMaskInterface._global_mapping
    monkeypatch.setitem(functions, "eager", functions["eager"])
    make_eager_mask_capturable()
    monkeypatch.delattr(torch, "tensor")
    assert masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["eager"](**SIZES).shape == (2, 1, 2, 4)
