import math

import pytest

from graphparity.stats.fit import Fitted


@pytest.mark.parametrize(
    ("name", "size", "words"),
    [
        ("RoPE base", math.log(0.1, 1.05), "90.0% too low"),
        ("RoPE base", math.log(10, 1.05), "900.0% too high"),
        ("attention scale", -2, "2.0% too low"),
        ("attention scale", -225, "far too low"),
    ],
)
def test_a_likely_error_is_stated_as_a_share_of_the_true_constant(name, size, words):
    assert words in Fitted(name, size, abs(size), 1, 1, 1).finding().message
