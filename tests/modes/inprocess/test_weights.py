import pytest

from checking import small_check


@pytest.mark.parametrize(
    ("name", "update", "verdict"),
    [
        ("merges_once", False, "pass"),
        ("merges_once", True, "mismatch"),
        ("merges_after_each_load", True, "pass"),
    ],
)
def test_a_merged_copy_must_follow_an_update_and_only_then(name, update, verdict):
    assert small_check(f'patch("serving_patches:{name}")', update_weights=update).verdict == verdict


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_a_captured_graph_follows_weights_that_change_in_place(options):
    result = small_check("graph(sizes=[4])", update_weights=True, **options).assert_ok()
    assert "weight updates" not in repr(result)
