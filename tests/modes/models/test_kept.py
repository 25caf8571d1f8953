import pytest
import torch
import transformers

import routed_model
from graphparity_modes.models.load import load_model
from graphparity_modes.models.tiny import build_tiny

BIAS, ROUTER = (f"model.layers.1.mlp.gate.{name}" for name in ("e_score_correction_bias", "weight"))


def loaded(name, dtype, round_all_weights=False):
    return load_model(name, dtype, torch.device("cpu"), False, round_all_weights)[0].state_dict()


def test_a_factorys_router_bias_is_not_rounded_unless_all_weights_are():
    assert tuple(loaded("routed_model:model", "bfloat16")[BIAS].tolist()) == routed_model.BIAS
    released = loaded("routed_model:model", "bfloat16", round_all_weights=True)
    assert {tensor.dtype for tensor in released.values()} == {torch.bfloat16}


def test_a_tiny_models_router_holds_its_rounded_values_in_float32():
    today, released = (loaded("tiny:deepseek_v3", "bfloat16", old)[ROUTER] for old in (False, True))
    assert torch.equal(today, released.to(today.dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["tiny:deepseek_v3,layers=2", "tiny:gpt_oss,layers=2"])
def test_a_built_model_gets_the_dtypes_that_its_checkpoint_would(tmp_path, name, dtype):
    build_tiny(name).save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).state_dict()
    assert {key: tensor.dtype for key, tensor in loaded(name, dtype).items()} == {
        key: tensor.dtype for key, tensor in saved.items()
    }
