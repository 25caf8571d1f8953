import pytest

from checking import small_check


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("experts_called_on_halves", "pass"),
        ("experts_called_on_reversed_tokens", "pass"),
        ("halves_scaled_twice", "mismatch"),
    ],
)
def test_experts_may_get_a_step_s_tokens_in_pieces_or_in_another_order(name, verdict):
    result = small_check(f'patch("expert_patches:{name}", waive_evidence=True)', "tiny:mixtral")
    assert result.verdict == verdict, result
