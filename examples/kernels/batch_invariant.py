"""A patch that makes a Llama-like model batch invariant, slowly: each token is computed on its own.

    graphparity invariance tiny:llama --mode 'patch("batch_invariant:use_in_model")' --exact

A kernel picks its order of sums, and its vector or scalar code, by the shapes that it is given. Here every
token meets the same shapes, whatever stands beside it.
"""

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask


def token_by_token(forward):
    def run(values):
        # Each is a fresh copy, since a kernel may also choose by how its input is aligned.
        outputs = [forward(token.clone()) for token in values.reshape(-1, 1, values.shape[-1])]
        return torch.cat(outputs).view(*values.shape[:-1], -1)

    return run


def position_by_position(forward):
    def run(values, position_ids):
        tables = [forward(values, position.view(1, 1)) for position in position_ids.flatten()]
        return tuple(torch.cat(each).view(*position_ids.shape, -1) for each in zip(*tables, strict=True))

    return run


def attend(module, query, key, value, mask, scaling, **options):
    """Each query meets its own keys alone, with no padding and no masked column."""
    rows, heads, width, size = query.shape
    out = query.new_zeros(rows, width, heads, size)
    for row in range(rows):
        for column in range(width):
            seen = mask[min(row, len(mask) - 1), 0, column]
            keys, values = (each[row][:, seen].float().contiguous() for each in (key, value))
            queries = query[row, :, column].float().reshape(len(keys), -1, size).clone()
            out[row, column] = ((queries @ keys.mT * scaling).softmax(-1) @ values).view(heads, size)
    return out, None


def use_in_model(model):
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) or name.endswith(("norm", "act_fn")):
            module.forward = token_by_token(module.forward)
        elif name.endswith("rotary_emb"):
            module.forward = position_by_position(module.forward)
    AttentionInterface.register("invariant", attend)
    AttentionMaskInterface.register(
        "invariant", lambda **asked: sdpa_mask(**asked | {"allow_is_causal_skip": False})
    )
    model.set_attn_implementation("invariant")
