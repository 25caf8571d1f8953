import numpy as np
import pytest

from graphparity.stats.modules import Outputs, near_ties, weigh_module

TOKENS, WIDTH, NOISE = 200, 256, 0.005


def worst(change, first_value=None):
    draw = np.random.default_rng(0).standard_normal
    wide = draw((TOKENS, WIDTH))
    wide[0, 0] = first_value or wide[0, 0]
    plain, candidate = (wide + NOISE * draw(wide.shape) for _ in range(2))
    change(candidate)
    places = np.arange(TOKENS)
    outputs = Outputs(candidate, plain, wide, places // 10, places, decoded=places >= TOKENS - 10)
    return max(weigh_module(outputs, "bfloat16").figures, key=lambda figure: figure.margin)


def scaling(where, factor):
    return lambda values: np.multiply(values[where], factor, out=values[where])


def test_other_rounding_of_the_same_size_is_far_inside_every_limit():
    assert worst(lambda values: None).margin < 0.5


@pytest.mark.parametrize(
    ("where", "factor", "clause"),
    [
        (np.s_[7], 1.06, "token"),
        (np.s_[:, 3], 1.06, "column"),
        (np.s_[:], 1.008, "size"),
        (np.s_[-10:], 1.02, "size"),
    ],
)
def test_an_error_that_pooling_would_hide_is_found(where, factor, clause):
    figure = worst(scaling(where, factor))
    assert (figure.clause, figure.margin > 1) == (clause, True)


def test_one_value_that_is_not_a_number_is_over_the_limit():
    assert worst(scaling(np.s_[5, 5:6], np.nan)).margin > 1


def test_only_a_first_token_with_a_huge_activation_may_round_further_and_a_fault_there_is_still_found():
    slightly, grossly = scaling(np.s_[0], 1.06), scaling(np.s_[0], 1.25)
    assert worst(slightly, first_value=12).margin < 1 < worst(grossly, first_value=12).margin
    assert worst(slightly).margin > 1


def test_a_swap_of_experts_is_excused_only_as_far_as_rounding_moved_any_score():
    gaps, wobbles = np.array([0.03, 0.03, 0.2, 0.5]), np.array([0.003, 0.003, 0.003, 0.06])
    swapped = np.array([True, False, True, False])
    assert near_ties(gaps, wobbles, swapped, "bfloat16").tolist() == [True, False, False, False]
