import shutil

import peft
import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import FP8Linear

from checking import reasons, small_check
from graphparity import UsageError
from graphparity.checks.api import make_case
from graphparity_modes.models import load
from graphparity_modes.models.digest import digest_weights
from graphparity_modes.models.tiny import build_tiny
from graphparity_modes.oracle.alterations import widen

CPU, TOKENS = torch.device("cpu"), torch.tensor([[5, 6, 7]])


def loaded(name, dtype="float32"):
    return load.load_model(str(name), dtype, CPU, trust_remote_code=False)[0]


@pytest.fixture
def lora(tmp_path):
    """Its folder, and the logits that peft itself gives."""
    build_tiny("tiny:llama").save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "lora")
    return tmp_path / "lora", tuned(TOKENS).logits


def test_a_lora_loads_on_its_base_and_passes(lora):
    folder, logits = lora
    assert torch.equal(loaded(folder)(TOKENS).logits, logits)
    assert not torch.allclose(loaded(folder.parent / "base")(TOKENS).logits, logits)
    small_check("graph", folder, dtype="bfloat16").assert_ok()
    ours, bare = (digest_weights(make_case(str(each), "graph")) for each in (folder, folder.parent / "base"))
    assert ours and bare and ours != bare
    with pytest.raises(UsageError, match="merge it into its base"):
        small_check("tp", folder)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda lora: shutil.rmtree(lora.parent / "base"), "correct its base_model_name_or_path"),
        (lambda lora: (lora / "adapter_config.json").write_text("{}"), "names no base model"),
        (lambda lora: (lora / "adapter_config.json").write_text("{"), "damaged"),
        (lambda lora: (lora / "adapter_model.safetensors").write_text("x"), "damaged"),
        (lambda lora: (lora / "adapter_model.safetensors").unlink(), "pickles are never loaded"),
        (
            lambda lora: build_tiny("tiny:llama,layers=2").save_pretrained(lora.parent / "base"),
            "does not fit",
        ),
    ],
)
def test_a_lora_that_cannot_load_whole_is_refused(lora, damage, words):
    damage(lora[0])
    with pytest.raises(UsageError, match=words):
        loaded(lora[0])


def test_an_encoder_decoder_is_refused(tmp_path):
    transformers.T5Config().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="is an encoder-decoder"):
        loaded(tmp_path)


def test_a_decoder_that_would_count_padding_as_tokens_is_refused():
    assert "takes no positions" in reasons(small_check("graph", "tiny:trocr"))


@pytest.mark.long
def test_a_vision_language_model_is_checked_through_its_text_path():
    (found,) = small_check("graph(sizes=[4])", "HuggingFaceTB/SmolVLM-256M-Instruct").assert_ok().checks
    assert "images (--images)" in found.coverage.unseen


def with_fp8_head():
    """Its blocks do not divide the weight, and each has another scale."""
    model = build_tiny("tiny:llama,layers=1").requires_grad_(False)
    head = FP8Linear(64, 264, block_size=(128, 48)).requires_grad_(False)
    head.weight.copy_(model.lm_head.weight)
    head.weight_scale_inv.copy_(torch.arange(1.0, 7.0).view(3, 2) / 7)
    scales = head.weight_scale_inv[torch.arange(264)[:, None] // 128, torch.arange(64) // 48]
    model.lm_head = head
    return model, head.weight.float() * scales


def test_the_oracle_applies_the_scales_of_fp8_weights(monkeypatch):
    model, values = with_fp8_head()
    monkeypatch.setattr(load, "resolve_function", lambda name: lambda: model)
    assert loaded("some:factory", "bfloat16").lm_head.weight.dtype is torch.float8_e4m3fn
    widen(model, torch.float32, CPU)
    assert torch.allclose(model(TOKENS).logits, model.model(TOKENS).last_hidden_state @ values.T, atol=1e-5)


def test_hub_kernels_run_in_the_candidate_alone_and_are_named():
    pytest.importorskip("kernels")
    if not hasattr(transformers.PreTrainedModel, "reset_kernels"):
        pytest.skip("this transformers loads no hub kernels by default")
    (found,) = small_check("graph", "hub_kernels:with_a_wrong_norm").checks
    assert found.verdict == "mismatch"
    assert found.provenance["hub_kernels"] == ["RMSNorm"]
