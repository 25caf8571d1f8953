"""Ports of a checkpoint that are right, and some that are not."""

import sys
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import own_decoders

sys.path.append(str(Path(__file__).parents[3] / "examples" / "ports"))
from small_engine import Engine


def function(model, dtype, device, change=lambda model: None):
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    change(loaded)
    outputs = []
    for layer in loaded.model.layers:
        layer.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))

    def logits(tokens):
        outputs.clear()
        return loaded(torch.tensor([tokens])).logits[0].float().numpy(), list(outputs)

    return logits


def _to_int8(model):
    def rounded(values):
        scale = values.abs().amax(-1, keepdim=True) / 127
        return (values / scale).round() * scale

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded(layer.weight.data)
            layer.register_forward_pre_hook(lambda module, inputs: rounded(inputs[0]))


def _to_int4_weights(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            groups = layer.weight.data.unflatten(1, (-1, 32))
            scale = groups.abs().amax(-1, keepdim=True) / 7
            layer.weight.data = ((groups / scale).round() * scale).flatten(1)


def _other_tokens(model):
    model.lm_head.weight.data = model.lm_head.weight.data.roll(1, 0)


def _lower_base(model, factor=0.9):
    frequencies = model.model.rotary_emb.inv_freq
    frequencies /= factor ** (torch.arange(len(frequencies)) / len(frequencies))


def _gelu_in_the_second_layer(model):
    model.model.layers[1].mlp.act_fn = torch.nn.GELU()


def as_int8(model):
    """A patch, and not a factory."""
    _to_int8(model)


wrong_base = partial(function, change=_lower_base)
one_wrong_layer = partial(function, change=_gelu_in_the_second_layer)
int8 = partial(function, change=_to_int8)
int8_with_a_wrong_base = partial(function, change=lambda model: (_to_int8(model), _lower_base(model, 0.1)))
int4 = partial(function, change=_to_int4_weights)
int4_with_other_tokens = partial(
    function, change=lambda model: (_to_int4_weights(model), _other_tokens(model))
)


def in_bfloat16(model, dtype, device):
    return function(model, "bfloat16", device)


def last_row_only(model, dtype, device):
    return lambda tokens, whole=function(model, dtype, device): whole(tokens)[0][-1]  # noqa: B008


def nothing(model, dtype, device):
    return None


class Leaking(Engine):
    """A request sees the first token of the one before it."""

    def visible(self, owners, positions):
        return super().visible(owners, positions) | (
            (owners[:, None] - 1 == self.owners) & (self.positions == 0)
        )


class Careless(Engine):
    """An aborted request's cells stay in the pool, and pass to a request that runs."""

    def abort(self, id_):
        del self.running[id_]
        self.owners[self.owners == id_] = next(iter(self.running), id_)


class Joining(Engine):
    """A request that joins while others decode skips its first token."""

    def add(self, request):
        is_late = any(each.computed for each in self.running.values())
        super().add(request)
        self.running[request.id].computed = int(is_late and len(request.prompt) > 1)


class Telling(Engine):
    event = "a second chunk"

    def schedule(self):
        begun = {id_ for id_, each in self.running.items() if 0 < each.computed < len(each.tokens) - 1}
        chosen = super().schedule()
        self.chunked = begun & {id_ for id_, _, _ in chosen}
        return chosen

    def events(self):
        return [(id_, self.event) for id_ in self.chunked]


class Listing(Engine):
    """It gives five log-probabilities, and cannot be fed."""

    def __getattribute__(self, name):
        if name == "feed":
            raise AttributeError(name)
        return super().__getattribute__(name)

    def step(self):
        tops = ((id_, token, logits.log_softmax(-1).topk(5)) for id_, token, logits in super().step())
        return [
            (id_, token, dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)))
            for id_, token, top in tops
        ]


def decoder(model, dtype, device, wrong=False):
    torch.manual_seed(0)
    made = own_decoders.example().to(getattr(torch, dtype))
    if wrong:
        own_decoders.branch_too_large(made)
    return made


wrong_decoder = partial(decoder, wrong=True)
