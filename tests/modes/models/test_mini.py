import pytest
import torch
import transformers

from checking import small_check
from graphparity import UsageError, check
from graphparity.cli.main import main
from graphparity_modes.models.load import load_model
from graphparity_modes.models.mini import mini_config


@pytest.fixture
def full_size(tmp_path):
    def saved(architecture, **fields):
        transformers.CONFIG_MAPPING[architecture](**fields).save_pretrained(tmp_path / architecture)
        return f"mini:{tmp_path / architecture}"

    return saved


@pytest.mark.parametrize("architecture", ["deepseek_v3", "gpt_oss", "qwen3_next"])
def test_a_full_size_config_passes_with_no_weights(full_size, architecture):
    small_check("graph(sizes=[4])", full_size(architecture)).assert_ok()


@pytest.mark.parametrize(
    ("architecture", "kept", "shrunk"),
    [
        (
            "deepseek_v3",
            "qk_nope_head_dim kv_lora_rank n_group topk_group num_experts_per_tok",
            (4, 256, 4, 4),
        ),
        ("gpt_oss", "head_dim sliding_window rope_parameters max_position_embeddings", (3, 256, 16, 2)),
        ("qwen3_next", "head_dim linear_key_head_dim num_experts_per_tok rope_parameters", (4, 256, 16, 2)),
        ("gemma3_text", "head_dim sliding_window query_pre_attn_scalar", (6, 256, 4, 2)),
    ],
)
def test_it_keeps_what_kernels_depend_on_and_its_sizes_are_frozen(full_size, architecture, kept, shrunk):
    full, small = transformers.CONFIG_MAPPING[architecture](), mini_config(full_size(architecture), False)
    assert all(getattr(full, name) == getattr(small, name) for name in kept.split())
    assert set(getattr(full, "layer_types", ())) == set(getattr(small, "layer_types", ()))
    sizes = (small.num_hidden_layers, small.hidden_size, small.num_attention_heads, small.num_key_value_heads)
    assert sizes == shrunk


def test_its_weights_show_a_small_fault(full_size):
    fault = 'inject("half-attention-scale", size=0.05)'
    options = {"dtype": "bfloat16", "twin": False, "modules": False, "effort": "quick"}
    assert check(full_size("qwen3"), fault, **options).verdict == "mismatch"


def test_a_saved_miniature_is_the_same_model_with_the_same_tokens(full_size, tmp_path, capsys):
    name, folder = full_size("gpt_oss"), tmp_path / "saved"
    words = ["mini", name.removeprefix("mini:"), "-o", str(folder)]
    assert main(words) == 0 and "GptOssForCausalLM with 3 layers" in capsys.readouterr().out
    (built, ours), (saved, theirs) = (
        load_model(each, "float32", torch.device("cpu"), False) for each in (name, str(folder))
    )
    tokens = ours.encode(text := "Tides, \n\tthé 潮")
    assert theirs.encode(text) == tokens and theirs.decode(tokens) == text
    assert torch.equal(built(torch.tensor([tokens])).logits, saved(torch.tensor([tokens])).logits)
    assert main(words) == 2 and "nothing is overwritten" in capsys.readouterr().err


def test_a_config_that_stays_large_is_refused(full_size):
    with pytest.raises(UsageError, match=r"cannot be shrunk .* weights"):
        mini_config(full_size("gpt2", n_positions=10**7), False)


@pytest.mark.parametrize(
    ("config", "output", "words"),
    [
        ('{"model_type": "llama", "hidden_size": "x"}', "out", "is invalid"),
        ('{"model_type": "qwen3_vl"}', "out", "no causal LM for the text model"),
        ('{"model_type": "gpt2"}', "config.json/out", "cannot be written"),
    ],
)
def test_bad_input_is_a_usage_error(tmp_path, capsys, config, output, words):
    (tmp_path / "config.json").write_text(config)
    assert main(["mini", str(tmp_path), "-o", str(tmp_path / output)]) == 2
    assert words in capsys.readouterr().err
