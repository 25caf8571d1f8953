from checking import small_check


def test_a_kernel_that_always_casts_fails_its_twin_which_names_the_cast_and_suggests_no_twin():
    half, twin = small_check('patch("half_kernels:norm_in_bfloat16")', dtype="bfloat16").checks
    assert twin.verdict == "mismatch" and not any("casts" in note for note in half.notes)
    assert any(note.endswith("to bfloat16 in model.norm (half_kernels.py:8)") for note in twin.notes)
    assert twin.notes[-1].endswith("use --no-twin")


def test_a_float32_mismatch_names_an_autocast_and_has_no_twin_to_turn_off():
    result = small_check('patch("half_kernels:mlps_under_autocast")')
    assert result.verdict == "mismatch" and "to float16 in model.layers.0.mlp.gate_proj" in str(result)
    assert "--no-twin" not in str(result)
