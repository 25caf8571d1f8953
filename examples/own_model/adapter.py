"""graphparity check adapter:model --mode graph"""

import torch
from small_gpt import ModelArgs, Transformer


class Adapted(Transformer):
    def __init__(self, args):
        super().__init__(args)
        self.vocabulary, self.context = args.vocab_size, args.block_size

    def allocate(self, slots, positions):
        self.setup_caches(slots, positions + 1)  # padding writes to the last, which no token sees

    def forward(self, tokens, positions, slots):
        spare = self.layers[0].attention.kv_cache.keys.shape[1] - 1
        return super().forward(tokens, torch.where(positions < 0, spare, positions), slots)


def model():
    """A real factory would load a checkpoint here. Random weights must be large enough to show a fault."""
    adapted = Adapted(ModelArgs())
    for weight in adapted.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=1.3 / weight.shape[1] ** 0.5)
    return adapted
