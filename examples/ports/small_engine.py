"""An engine with its own scheduler: graphparity check MODEL --mode 'port("small_engine:Engine")'

Each step packs decodes and chunks of prompts into one row, within a budget. All requests share one
pool of keys and values, and a mask keeps them apart.
"""

from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, DynamicCache


@dataclass
class Sequence:
    tokens: list[int]
    left: int  # tokens to give
    computed: int = 0


class Engine:
    budget = 96  # tokens in a step

    def __init__(self, model, dtype, device):
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(device)
        self.running, self.pool = {}, DynamicCache()
        self.owners = self.positions = torch.zeros(
            0, dtype=torch.long, device=device
        )  # of each cell of the pool

    def add(self, request):
        self.running[request.id] = Sequence(request.prompt, request.steps)

    def feed(self, id_, token):
        self.running[id_].tokens[-1] = token

    def schedule(self):
        """Each token of the next step, as its request, its position and its id."""
        chosen = []
        for id_, each in sorted(
            self.running.items(), key=lambda item: len(item[1].tokens) - item[1].computed
        ):
            end = min(len(each.tokens), each.computed + self.budget - len(chosen))
            chosen += [(id_, at, each.tokens[at]) for at in range(each.computed, end)]
            each.computed = end
        return chosen

    def visible(self, owners, positions):
        return (owners[:, None] == self.owners) & (positions[:, None] >= self.positions)

    def step(self):
        chosen = self.schedule()
        owners, positions, tokens = torch.tensor(chosen, device=self.owners.device).T
        self.owners, self.positions = torch.cat([self.owners, owners]), torch.cat([self.positions, positions])
        mask = self.visible(owners, positions)[None, None]
        logits = self.model(tokens[None], mask, positions[None], self.pool).logits[0]
        advanced = [
            (id_, int(row.argmax()), row)
            for (id_, at, _), row in zip(chosen, logits, strict=True)
            if at == len(self.running[id_].tokens) - 1
        ]
        for id_, token, _ in advanced:
            self.running[id_].tokens.append(token)
            self.running[id_].left -= 1
            if not self.running[id_].left:
                self.free(id_)
        return advanced

    def abort(self, id_):
        self.free(id_)

    def free(self, id_):
        del self.running[id_]
        kept = self.owners != id_
        self.owners, self.positions = self.owners[kept], self.positions[kept]
        for layer in self.pool.layers:
            layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
