from pathlib import Path

import pytest

from checking import small_check

LONG = {
    "prompts": ["The tide goes out twice a day, and comes back in as often", "Seven times seven"],
    "steps": 4,
}


@pytest.mark.parametrize(
    ("name", "verdict"), [("paged_in_torch", "pass"), ("paged_without_window", "mismatch")]
)
def test_a_kernel_gets_the_pool_its_tables_and_the_window(name, verdict):
    assert small_check(f'patch("serving_patches:{name}")+serve', "tiny:mistral", **LONG).verdict == verdict


@pytest.mark.parametrize(
    ("function", "verdict"),
    [("paged_attention:use_in_model", "pass"), ("serving_patches:triton_takes_blocks_in_order", "mismatch")],
)
def test_the_triton_example_passes_unless_it_takes_blocks_to_be_in_order(monkeypatch, function, verdict):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples" / "kernels")
    result = small_check(f'patch("{function}")+serve', "tiny:llama,layers=1", **LONG)
    assert result.verdict == verdict, result
