import subprocess
import sys

import pytest
import torch

from graphparity import LLMTestCase, UsageError, check
from graphparity_modes.models.load import load_model
from graphparity_modes.quantization import dequantize, find_scheme, quantize, quantized_layers

PROMPTS = ["The tide goes out twice", "def f(x):", "one two one"]


def tiny(name="tiny:llama", dtype="float32"):
    return load_model(name, dtype, torch.device("cpu"), False)[0]


@pytest.mark.parametrize("scheme", ["int8", "int4", "float8"])
def test_weight_only_schemes_pass_within_float32_noise_and_survive_a_reload(scheme):
    (found,) = check("tiny:llama", "graph(sizes=[2])", quantization=scheme, effort="quick").checks
    assert found.ok, found.reasons
    assert found.evidence["quantization"]["layers"] == 21
    assert "oracle" in found.noise.source and found.tally.sensitivity < 1e-3
    assert "the same weights loaded again" in found.coverage.reached


def test_a_scale_that_is_off_by_a_fifth_of_a_percent_is_a_mismatch():
    case = LLMTestCase("tiny:llama", PROMPTS, quantization="int8")
    assert check(case, 'patch("quantization_doubles:stretch_one_scale")', steps=4).verdict == "mismatch"


def test_dynamic_quantization_allows_other_rounding_says_what_it_can_see_and_sees_a_wrong_scale():
    modes = [f'patch("quantization_doubles:{name}")' for name in ("reorder_the_norm", "double_one_scale")]
    result = check("tiny:llama", modes, quantization="int8-dynamic", prompts=PROMPTS, steps=24)
    harmless, faulty = result.checks
    assert (harmless.verdict, faulty.verdict) == ("pass", "mismatch")
    assert f"{harmless.tally.median_limit:.2g} at the median step" in repr(result)


def test_an_unknown_scheme_is_a_usage_error():
    with pytest.raises(UsageError, match="unknown quantization 'int9'; did you mean 'int8'"):
        check("tiny:llama", "graph", quantization="int9")


def test_a_scheme_that_the_device_lacks_is_unverified():
    (found,) = check("tiny:llama", "graph", quantization="fp8").checks
    assert found.unavailable and "capability 8.9" in found.reasons[0]


def test_gpt2s_transposed_layers_are_quantized_and_its_head_is_not():
    model, tokens = tiny("tiny:gpt2"), torch.tensor([[5, 3, 8, 1]])
    before = model(tokens).logits
    assert quantize(model, find_scheme("int8"))["layers"] == 12
    assert "lm_head" not in dict(quantized_layers(model))
    assert 0 < (model(tokens).logits - before).abs().max() < 0.5


@pytest.mark.parametrize("architecture", ["falcon", "mamba"])
def test_models_that_multiply_by_a_weight_themselves_still_run(architecture):
    model, tokens = tiny(f"tiny:{architecture}"), torch.tensor([[5, 3, 8, 1]])
    before = model(tokens).logits
    quantize(model, find_scheme("int8"))
    assert 0 < (model(tokens).logits - before).abs().max() < 1


def test_quantizing_twice_is_refused():
    model = tiny()
    quantize(model, find_scheme("int8"))
    with pytest.raises(UsageError, match="quantized already"):
        quantize(model, find_scheme("int4"))


@pytest.mark.parametrize("at_once", [True, False])
def test_dequantized_weights_compute_what_the_quantized_ones_do(at_once):
    model, tokens = tiny("tiny:qwen2"), torch.tensor([[5, 3, 8, 1]])
    quantize(model, find_scheme("w8a16"))
    expected = model(tokens).logits
    dequantize(model, torch.float32, at_once)
    assert not any(quantized_layers(model))
    torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_importing_torchao_prints_nothing():
    program = "from graphparity_modes.quantization import import_torchao; import_torchao()"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ran.stderr == ""


@pytest.mark.long
def test_compiled_int8_agrees_with_eager_int8():
    result = check("tiny:llama,layers=1", "compile", quantization="int8", prompts=PROMPTS, steps=6)
    assert result.ok, result


@pytest.mark.parametrize(
    ("name", "verdict"), [("as_int4_again", "pass"), ("as_int4_with_a_wrong_scale", "mismatch")]
)
def test_a_quantization_in_the_reference_reaches_the_oracle(name, verdict):
    mode, reference = (f'patch("quantization_doubles:{each}")' for each in (name, "as_int4"))
    result = check("tiny:llama,layers=1", mode, reference=reference, prompts=PROMPTS, steps=4)
    assert result.verdict == verdict, result


@pytest.mark.parametrize("model", ["tiny:llama,layers=1", "tiny:llava,layers=1"])
def test_a_quantizer_that_fails_only_on_uneven_rows_is_found_on_harsh_weights(model):
    modes = [
        f'patch("quantization_doubles:{name}", precision="int8-weights")'
        for name in ("to_int8", "to_int8_by_deviation")
    ]
    right, wrong = check(model, modes, prompts=PROMPTS, steps=3, images=False).checks
    assert right.ok and any("constant" in each for each in right.coverage.reached), right
    assert wrong.verdict == "mismatch" and "harsh=1" in wrong.rerun
