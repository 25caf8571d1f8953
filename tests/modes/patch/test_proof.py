import pytest

from checking import TRACED, reasons, small_check
from graphparity import UsageError, check, check_workload


def patch(name, proof=None, more=""):
    return f'patch("fallback_patches:{name}"' + (f', proof="{proof}"' if proof else more) + ")"


@pytest.mark.parametrize(
    "name",
    [
        "missing_extension",
        "prepares_then_falls_back",
        "guard_never_met",
        "custom_op_falls_back",
        "only_inference_mode",
        "wide_batches_only",
        "compiles_only_a_self_test",
    ],
)
def test_a_kernel_that_falls_back_is_unverified_and_the_result_says_how_to_prove_it(name):
    why = reasons(small_check(patch(name)))
    assert "changed nothing" in why
    assert 'proof="pkg:kernel"' in why
    assert "waive_evidence=True" in why


def test_a_kernel_that_steps_aside_for_the_compiler_is_proved_only_without_it():
    small_check(patch("not_when_compiling")).assert_ok()
    assert "changed nothing" in reasons(small_check(f"{patch('not_when_compiling')}+{TRACED}"))


@pytest.mark.parametrize(
    ("name", "change"), [("unseen_by_torch", "computing ops"), ("own_compile", "graphs")]
)
def test_a_kernel_with_the_stock_numbers_is_proved_by_what_ran(name, change):
    (result,) = small_check(patch(name)).assert_ok().checks
    assert change in result.evidence["patch"]["changed"][0]
    assert not result.notes


def test_a_kernel_for_wide_batches_is_proved_by_a_workload_that_has_one():
    check("tiny:llama,layers=1", patch("wide_batches_only"), steps=2).assert_ok()


def test_the_result_names_the_modules_and_the_phase_that_showed_no_difference():
    (result,) = small_check(patch("last_norm_falls_back")).assert_ok().checks
    assert result.evidence["patch"]["unchanged_modules"] == ["model.norm"]
    assert "as a fallback would too: model.norm" in result.notes[0]
    assert "no difference in prefill" in small_check(patch("decode_only")).assert_ok().checks[0].notes[0]


@pytest.mark.parametrize("more", ["", "+graph(sizes=[4])", f"+{TRACED}"])
def test_a_named_kernel_proves_the_steps_in_which_it_returned(more):
    (result,) = small_check(patch("decode_only", "fallback_patches:kernel") + more).assert_ok().checks
    assert (result.evidence["patch"]["steps"], result.tally.steps) == (15, 18)
    assert result.notes == ("fallback_patches:kernel never ran in prefill",)


def test_a_named_method_proves_a_patch_that_shows_no_difference():
    assert "changed nothing" in reasons(small_check(patch("same_ops_in_a_method")))
    small_check(patch("same_ops_in_a_method", "fallback_patches:Kernels.norm")).assert_ok()


@pytest.mark.parametrize(
    ("name", "proof", "reason"),
    [
        ("prepares_then_falls_back", "fallback_patches:refusing_kernel", "never ran and returned"),
        ("decode_only", "fallback_patches:refusing_kernel", "never ran and returned"),
        ("missing_extension", "fused_extension:norm", "cannot import 'fused_extension'"),
    ],
)
def test_nothing_else_stands_in_for_a_named_kernel(name, proof, reason):
    assert reason in reasons(small_check(patch(name, proof)))


def test_a_waiver_passes_and_says_what_was_not_shown():
    (result,) = small_check(patch("missing_extension", more=", waive_evidence=True")).assert_ok().checks
    assert "evidence was waived" in result.notes[0]


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        (patch("decode_only", "kernel"), "package.module:name"),
        (patch("decode_only", "fallback_patches:Kernels"), "is no function"),
        (patch("decode_only", more=', proof="a:b", waive_evidence=True'), "keep one"),
    ],
)
def test_a_proof_of_the_wrong_form_is_refused(mode, message):
    with pytest.raises(UsageError, match=message):
        small_check(mode)


@pytest.mark.parametrize("proof", [None, "fallback_patches:kernel"])
def test_prompts_scored_outside_the_compiler_prove_nothing_inside_it(proof):
    batches = [
        {"requests": [{"prompt": [5, 6, 7], "steps": 1}], "scored": scored} for scored in (False, True)
    ]
    result = check_workload("tiny:llama,layers=1", f"{patch('not_when_compiling', proof)}+{TRACED}", batches)
    assert "not_when_compiling" in reasons(result)


def test_a_kernel_for_one_token_a_step_is_not_proved_under_speculation():
    assert "changed nothing" in reasons(small_check(f"{patch('decode_only')}+ngram"))


def test_a_model_that_a_patch_compiled_passes_and_proves_no_later_patch():
    small_check(patch("whole_model_compiled"), "tiny:llama,layers=1").assert_ok()
    both = f"{patch('whole_model_compiled')}+{patch('same_ops_in_a_method')}"
    assert 'same_ops_in_a_method") changed nothing' in reasons(small_check(both, "tiny:llama,layers=1"))


def test_the_matmul_that_a_reshape_selects_is_no_other_op():
    assert "changed nothing" in reasons(small_check(patch("flattens_for_the_head"), batch_size=1))


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("held_in_a_closure", "kernel"),
        ("held_in_a_list", "kernel"),
        ("held_as_a_default", "kernel"),
        ("through_torch_ops", "copy_op"),
    ],
)
def test_a_named_kernel_is_seen_however_the_patch_holds_it(name, kernel):
    small_check(patch(name, f"fallback_patches:{kernel}")).assert_ok()


def test_a_named_kernel_does_not_hide_the_modules_that_fell_back():
    (result,) = small_check(patch("last_norm_falls_back", "fallback_patches:kernel")).assert_ok().checks
    assert result.evidence["patch"]["unchanged_modules"] == ["model.norm"]


@pytest.mark.parametrize(
    ("name", "proof", "verdict"),
    [
        ("copies", "", "pass"),
        ("copies", ', proof="triton_patches:copy"', "pass"),
        ("empty_grid", "", "unverified"),
    ],
)
def test_a_triton_launch_proves_a_patch_that_changes_nothing_else(name, verdict, proof):
    (result,) = small_check(f'patch("triton_patches:{name}"{proof})', "tiny:llama,layers=1", steps=2).checks
    assert (result.verdict, result.notes) == (verdict, ())


@pytest.mark.parametrize(
    ("mode", "sign"),
    [
        (patch("own_code_for_a_missing_module"), "caught ModuleNotFoundError"),
        (patch("own_code_for_a_missing_operator"), "caught AttributeError"),
        (patch("own_code_for_a_missing_library"), "caught OSError"),
        (patch("own_code_for_a_refusal"), "caught NotImplementedError: no kernel for this device"),
        (patch("own_code_after_a_look"), "caught a failed search for fused_extension"),
        ('patch("triton_patches:only_on_a_gpu")', "names copy, and launched no kernel"),
    ],
)
def test_a_fallback_to_the_patch_s_own_right_code_is_unverified(mode, sign):
    assert f"may have fallen back, since its code {sign}" in reasons(small_check(mode))


def test_a_caught_failure_is_no_doubt_if_a_kernel_ran_all_the_same():
    small_check(patch("copes_with_two_versions")).assert_ok()
    small_check(patch("own_code_for_a_missing_module", "fallback_patches:kernel")).assert_ok()
    (result,) = small_check(patch("own_code_for_one_refused_shape")).assert_ok().checks
    assert "in some steps" in result.notes[0]


def test_the_stock_steps_that_wait_in_a_fork_give_this_worker_s_own_bits():
    options = {"steps": 2, "env": {"OMP_NUM_THREADS": "2"}}
    assert "changed nothing" in reasons(check("tiny:llama,layers=1", patch("guard_never_met"), **options))
