import math

import pytest
import safetensors.torch
import torch

from graphparity import UsageError
from graphparity.ops import check_op, load_inputs, save_inputs


def test_saved_inputs_keep_values_strides_offsets_aliasing_and_plain_arguments(tmp_path):
    base = torch.arange(24.0, dtype=torch.bfloat16).view(4, 6)
    plain = [2**70, math.inf, None, "é", (True,), {1: torch.int8}]
    path = tmp_path / "new" / "inputs.safetensors"
    save_inputs(path, (base[1:, ::2], base.T, torch.empty(0, 3), plain), {"flag": torch.tensor(True)})
    (view, transposed, empty, loaded), kwargs = load_inputs(path)
    assert (view.stride(), view.storage_offset(), empty.shape, loaded) == ((6, 2), 6, (0, 3), plain)
    assert torch.equal(transposed, base.T) and kwargs["flag"].item() is True
    view[0, 0] = -1
    assert transposed[0, 1] == -1


@pytest.mark.parametrize("damage", ["cut short", "empty", "someone else's"])
def test_a_file_that_holds_no_inputs_gets_one_line(tmp_path, damage):
    path = tmp_path / "inputs.safetensors"
    save_inputs(path, (torch.ones(9),))
    other = safetensors.torch.save({"weight": torch.ones(2)})
    path.write_bytes({"cut short": path.read_bytes()[:-5], "empty": b"", "someone else's": other}[damage])
    with pytest.raises(UsageError, match="does not hold saved inputs"):
        load_inputs(path)


def test_inputs_that_cannot_be_saved_cost_no_finding(tmp_path):
    result = check_op(lambda x, f: f(x), lambda x, f: x + 1, (torch.ones(2), abs), save=tmp_path / "x")
    assert result.findings
    assert "the inputs were not saved" in str(result)
