import pytest

from checking import small_check


@pytest.mark.parametrize(
    ("mode", "cast"),
    [
        (
            'patch("half_kernels:norm_in_bfloat16", waive_evidence=True)',
            "to bfloat16 in model.norm (half_kernels.py:8)",
        ),
        ('patch("half_kernels:mlps_in_float16", waive_evidence=True)', "to float16 in model.layers.0"),
        ('patch("triton_patches:copies_through_bfloat16")', "to bfloat16 in model.norm (a Triton kernel)"),
    ],
)
def test_a_twin_is_held_to_the_precision_that_its_kernel_always_uses(mode, cast):
    half, twin = small_check(mode, "tiny:llama,layers=1", dtype="bfloat16").assert_ok().checks
    assert any(cast in note for note in twin.notes) and not any("casts" in note for note in half.notes)
    assert twin.noise.precision in cast and any("cast to half" in spot for spot in twin.coverage.unseen)


def test_such_a_twin_still_holds_its_other_modules_to_float32():
    mode = 'patch("half_kernels:norm_in_bfloat16_and_a_wrong_epsilon")'
    half, twin = small_check(mode, "tiny:llama,layers=1", dtype="bfloat16").checks
    assert half.ok and {each.module for each in twin.findings} == {"model.layers.0.post_attention_layernorm"}


def test_such_a_twin_still_fails_on_an_error_beyond_that_rounding():
    mode = 'patch("half_kernels:norm_in_bfloat16_and_wrong_in_float32", waive_evidence=True)'
    half, twin = small_check(mode, "tiny:llama,layers=1", dtype="bfloat16").checks
    assert (half.verdict, twin.verdict) == ("pass", "mismatch")


def test_a_float32_mismatch_names_an_autocast():
    result = small_check('patch("half_kernels:mlps_under_autocast")')
    assert result.verdict == "mismatch" and "to float16 in model.layers.0.mlp.gate_proj" in str(result)
