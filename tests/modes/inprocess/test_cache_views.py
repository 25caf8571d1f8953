import pytest

from checking import small_check
from graphparity import check

# Past the indexer's budget, a window, and two of the largest groups.
FAR = {"prompts": ["The tide goes out twice a day", "def count_words(text):", "Seven"], "steps": 16}


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "minimax", "roberta"])
def test_its_steps_agree_with_one_pass_when_captured_and_in_chunks(name):
    small_check(["graph(sizes=[4])", "serve(budget=9)"], f"tiny:{name}", **FAR).assert_ok()


def test_an_indexer_s_keys_roll_back_after_a_rejected_token():
    small_check('draft(model="tiny:glm_moe_dsa,layers=2", k=3)', "tiny:glm_moe_dsa", **FAR).assert_ok()


def test_the_built_workload_finds_an_indexer_that_drops_one_key_too_many():
    (found,) = check("tiny:deepseek_v32", 'patch("reach_patches:smaller_budget")', effort="quick").checks
    assert found.verdict == "mismatch"


@pytest.mark.parametrize("name", ["rwkv", "openai-gpt"])
def test_a_model_that_cannot_use_the_cache_is_refused_in_one_line(name):
    (found,) = small_check("graph", f"tiny:{name}").checks
    assert found.unavailable and not found.output and found.reasons[0].startswith(f"{name} takes")


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "glm_moe_dsa"])
def test_in_half_precision_the_oracle_follows_the_indexer_and_no_limit_is_widened(name):
    mode = 'inject("split-matmul")'
    (found,) = small_check(mode, f"tiny:{name}", dtype="bfloat16", twin=False, modules=False, **FAR).checks
    assert found.ok and not found.tally.jumpy and not found.tally.uncompared, found


def test_an_indexer_that_scores_wrongly_is_found_by_its_choice_of_keys():
    options = {"dtype": "bfloat16", "twin": False, "modules": False, **FAR}
    result = small_check('patch("reach_patches:indexer_head_dropped")', "tiny:deepseek_v32", **options)
    assert any(f.kind == "route" and "other keys" in f.message for f in result.findings), result
