import pytest
import torch

from checking import PROMPTS, reasons, small_check
from graphparity import UsageError
from graphparity.base.words import silent
from graphparity.checks.api import make_case
from graphparity.flow.baseline import LiveBaseline, aimed_at
from graphparity.mode import Traits
from graphparity_modes.models.load import load_model
from graphparity_modes.models.tiny import build_tiny
from graphparity_modes.oracle.alterations import widen, widen_layer_by_layer

FAMILIES = ["llama", "gpt2", "qwen2", "opt", "mistral"]
SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize(
    "name", [*(f"tiny:{a}" for a in FAMILIES), pytest.param(SMOL, marks=pytest.mark.long)]
)
def test_the_eager_runner_emits_what_generate_emits(name):
    steps = 12 if name == SMOL else 40  # past a tiny model's window
    case = make_case(name, "graph", prompts=PROMPTS, steps=steps, atol=1)
    reference = LiveBaseline(case, aimed_at(case, Traits()), silent).reference
    model, _ = load_model(name, "float32", torch.device("cpu"), trust_remote_code=False)
    for number, request in enumerate(reference.workload.requests):
        prompt = torch.tensor([request.prompt])
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=steps,
            eos_token_id=None,
        )
        assert reference.guide().tokens_of(number) == output[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize("architecture", FAMILIES)
def test_tiny_models_are_deep_and_long_enough_and_have_no_trivial_weight(architecture):
    model = build_tiny(f"tiny:{architecture}")
    assert (model.config.num_hidden_layers, model.config.max_position_embeddings) == (3, 2048)
    assert all(weight.std() > 0.05 for weight in model.parameters())


def test_tiny_weights_depend_on_the_seed_and_the_name_alone():
    torch.manual_seed(99)
    weights = build_tiny("tiny:llama").state_dict()
    assert weights["lm_head.weight"][0, :3].tolist() == pytest.approx(
        [0.422298, -0.257158, 0.519184], abs=1e-6
    )
    assert all(
        torch.equal(w, weights[name]) for name, w in build_tiny("tiny:llama,layers=2").state_dict().items()
    )
    assert not torch.equal(build_tiny("tiny:llama,seed=1").lm_head.weight, weights["lm_head.weight"])


@pytest.mark.parametrize(
    "architecture", ["bloom", "gemma2", "mixtral", "deepseek_v3", "jamba", "mamba", "qwen3_next"]
)
def test_unusual_architectures_pass_under_graph(architecture):
    result = small_check("graph(sizes=[4])", model=f"tiny:{architecture}", prompts=[*PROMPTS[:2], "x" * 30])
    assert result.ok, result


def test_a_factory_is_checked():
    assert small_check("graph", model="user_code:llama").ok


def test_a_folder_is_checked_and_a_pickle_is_refused(tmp_path):
    model = build_tiny("tiny:gpt2")
    model.save_pretrained(tmp_path)
    assert small_check("graph", model=tmp_path).ok
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match="pickles are never loaded"):
        small_check("graph", model=tmp_path, seed=1)


def test_remote_code_never_runs_without_the_flag(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UsageError, match="--trust-remote-code"):
        small_check("graph", model=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_reference_that_is_far_from_its_oracle_is_unverified():
    assert "the reference itself looks wrong" in reasons(small_check("graph", model="user_code:random_model"))


def test_widening_layer_by_layer_gives_the_same_numbers_and_keeps_the_narrow_weights():
    whole, layered, tokens = build_tiny("tiny:opt"), build_tiny("tiny:opt"), torch.tensor([[5, 9, 2]])
    widen(whole.eval(), torch.float64, torch.device("cpu"))
    widen_layer_by_layer(layered.eval(), torch.float64)
    with torch.no_grad():
        assert torch.equal(whole(tokens).logits, layered(tokens).logits)
    assert {weight.dtype for weight in layered.parameters()} == {torch.float32}


@pytest.mark.long
def test_a_pretrained_model_passes_compiled_and_captured():
    result = small_check(
        ["compile", "graph"], model="distilbert/distilgpt2", prompts=["The sea is", "def f(x):"]
    )
    assert result.ok, result
    assert result.checks[0].evidence["compile"]["backend"] == "inductor"
