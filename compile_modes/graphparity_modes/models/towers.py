"""Small vision-language models: a shrunk text model, under its own kind of vision tower made small."""

from typing import Any

import torch
import transformers

from graphparity_modes.models.seeded import fill_weights

_TOWER = {
    **dict.fromkeys(("hidden_size", "embed_dim", "intermediate_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "depth", "num_attention_heads", "num_heads"), 2),
    "fullatt_block_indexes": [1],
}
_TOKENS_AN_EDGE = 4
_SPECIAL = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
_FIRST_SPECIAL = 256  # after the bytes


def with_tower(whole: Any, text: Any) -> Any:
    """A config of the kind of `whole`, with this small `text` config."""
    tower = whole.vision_config.to_dict()
    tower |= {name: value for name, value in _TOWER.items() if name in tower}
    if "image_size" in tower:
        tower["image_size"] = tower["patch_size"] * _TOKENS_AN_EDGE * getattr(whole, "scale_factor", 1)
    else:  # such a tower ends in the text model's width
        tower["out_hidden_size" if "out_hidden_size" in tower else "hidden_size"] = text.hidden_size
    fields = {
        name: value for name, value in whole.to_dict().items() if "token" not in name and name != "dtype"
    }
    fields |= {"text_config": text.to_dict(), "vision_config": tower, "tie_word_embeddings": False}
    config = type(whole).from_dict(fields | ({"pad_token_id": 0} if hasattr(whole, "pad_token_id") else {}))
    for number, name in enumerate(_SPECIAL, _FIRST_SPECIAL):
        if hasattr(config, name):
            setattr(config, name, number)
    return config


def build_with_tower(config: Any, seed: int) -> Any:
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    fill_weights(model, seed)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):  # a patch's sum would dwarf its position
            module.weight.data /= (module.weight[0].numel() / module.weight.shape[-1]) ** 0.5
    # As in a trained model, an image's token is never the answer.
    model.get_output_embeddings().weight.data[_FIRST_SPECIAL : _FIRST_SPECIAL + len(_SPECIAL)] = 0
    return model
