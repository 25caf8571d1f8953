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
