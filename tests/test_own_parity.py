"""This project uses its own plugin, as docs/pytest.md shows. graphparity.toml holds its gate."""

import pytest

from graphparity import LLMTestCase

GREETINGS = LLMTestCase("tiny:qwen2", ["Hello,", "Good morning to", "Dear"])

pytestmark = pytest.mark.parity(cases=[GREETINGS], modes=["graph(sizes=[4])"], steps=6)


def test_a_padded_graph_computes_the_same_model(parity):
    (check,) = parity.check().checks
    assert check.evidence["graph"]["padded"] > 0


def test_the_numbers_are_those_of_the_golden_file(parity):
    parity.golden(name="greetings")
