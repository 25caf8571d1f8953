import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from checking import small_check
from graphparity_modes.models.load import read_model
from graphparity_modes.models.placement import spread, waiting_places
from graphparity_modes.oracle.alterations import widen_layer_by_layer

FIRST, SECOND = torch.device("cuda:0"), torch.device("cuda:1")


def size(module):
    return sum(weight.nbytes for weight in module.parameters())


def test_layers_fill_each_device_and_then_the_host_and_all_run_on_the_first():
    """Fake tensors have devices and no data, and refuse to mix devices as real ones do."""
    model = read_model("tiny:llama,layers=4", "bfloat16", False)[0]
    layers = model.model.layers
    rooms = {FIRST: size(model) - 3 * size(layers[0]), SECOND: 2.5 * size(layers[0])}
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                setattr(module, name, fake.from_tensor(weight))
        spread(model, FIRST, rooms)
        widen_layer_by_layer(model, torch.float32)  # as the oracle does
        hidden = torch.ones(1, 3, model.config.hidden_size, device=FIRST)
        angles = [torch.ones(1, 3, model.config.head_dim, device=FIRST)] * 2
        seen = []
        for layer in layers:
            layer.self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
            layer.mlp.register_forward_hook(lambda mlp, *_: seen.append(mlp.up_proj.weight))
            hidden = layer(hidden, position_embeddings=angles)
    assert [(weight.device, weight.dtype) for weight in seen] == [(FIRST, torch.float32)] * 4
    stored = [layer.mlp.up_proj.weight for layer in layers]
    assert [str(weight.device) for weight in stored] == ["cuda:0", "cuda:1", "cuda:1", "cpu"]
    assert {weight.dtype for weight in stored} == {torch.bfloat16}
    assert waiting_places(model) == ["cpu", "cuda:1"]


def test_a_spread_model_passes_and_shows_a_fault_and_says_where_it_was():
    modes = ["serve(budget=4)", 'inject("last-embedding-unread")']
    healthy, faulty = small_check(modes, "spread_model:build", prompts=[[5, 9, 2, 7, 7], [263]]).checks
    assert healthy.ok and any("layers waited on cpu:1" in note for note in healthy.notes), healthy
    assert faulty.verdict == "mismatch"


@pytest.mark.parametrize("mode", ["graph", "export"])
def test_a_mode_that_needs_the_model_in_one_place_says_how_to_shard_it(mode):
    (found,) = small_check(mode, "spread_model:build").checks
    assert found.unavailable and "add +tp(size=N)" in found.reasons[0]
