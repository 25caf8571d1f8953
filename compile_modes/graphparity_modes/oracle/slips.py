"""The slips that a port makes, as changes to a transformers model. One with no place there makes no edit."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from graphparity_modes.models.layers import input_embeddings, output_head, text_config
from graphparity_modes.oracle.alterations import ACTIVATIONS, MAKERS, Edits, holding, rotary_edits

_EPSILONS = ("variance_epsilon", "eps")
_OTHER_ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "quick_gelu", "silu", "relu")
_USUAL_CAPS = (30, 50)


@dataclass(frozen=True)
class Slip:
    words: str  # they follow "the model with"
    edits: Callable[[], Edits]


@dataclass(frozen=True)
class Dial:
    """A constant that may be off by any factor."""

    words: str  # they end before its value
    value: float  # in the model
    edits: Callable[[float], Edits]
    usual: tuple[float, ...]  # factors so far from 1 that no fit would get there


def dials(model: Any) -> Iterator[Dial]:
    config = text_config(model)
    theta, width = _rope(config).get("rope_theta"), config.hidden_size**0.5
    head = getattr(config, "head_dim", None) or config.hidden_size // getattr(
        config, "num_attention_heads", 1
    )

    def oracle_s(name: str) -> Callable[[float], Edits]:
        return lambda factor: MAKERS[name](model, factor - 1, torch.float32)

    words = "rope_theta=" if theta else "its RoPE bases multiplied by "
    yield Dial(
        words,
        theta or 1,
        oracle_s("RoPE base"),
        (0.01, 0.1, 0.5, 2, 10),
    )
    norms = [(vars(each), name) for each in model.modules() for name in _EPSILONS if vars(each).get(name)]
    yield Dial(
        "a norm epsilon of ",
        norms[0][0][norms[0][1]] if norms else 1,
        lambda factor: (mock.patch.dict(own, {name: own[name] * factor}) for own, name in norms),
        (0.01, 0.1, 10, 100),
    )
    yield Dial(
        "its attention scale multiplied by ", 1, oracle_s("attention scale"), (head**-0.5, 0.5, 2, head**0.5)
    )
    yield Dial(
        "its RoPE positions divided by ",
        1,
        lambda factor: rotary_edits(model, lambda frequencies: frequencies / factor),
        (0.5, 2, 4, 8),
    )
    for name, module, usual in (
        ("its embeddings", input_embeddings(model), (1 / width, 0.5, 2, width)),
        ("its logits", output_head(model), (0.5, 2)),
    ):
        yield Dial(f"{name} multiplied by ", 1, partial(_scaled, module), usual)


def slips(model: Any, longest: int) -> Iterator[Slip]:
    """`longest` is the most tokens that a sequence has."""
    config = text_config(model)
    yield Slip("RoPE on neighbouring pairs, and not on halves", partial(_in_rope, model, _paired))
    yield Slip(
        "queries and keys whose rows are permuted for the other RoPE layout",
        partial(_in_rope, model, _unpaired),
    )
    for sign, way in ((1, "ahead of"), (-1, "behind")):
        yield Slip(
            f"each query one position {way} its key", partial(_in_rope, model, partial(_shifted, sign))
        )
        yield Slip(f"{sign:+d} added to each norm's weight", partial(_norm_offset, model, sign))
    yield Slip(
        "positions that begin at 1",
        partial(_given, model, "position_ids", lambda n: torch.arange(1, n + 1)[None]),
    )
    if _rope(config).get("rope_type", "default") != "default":
        yield Slip("no RoPE scaling", partial(_plain_rope, model, _rope(config)["rope_theta"]))
    for name in _OTHER_ACTIVATIONS:
        yield Slip(f"the activation {name}", partial(_activation, model, name))
    yield Slip("its key-value heads tiled, and not repeated in place", partial(_tiled_heads, model))
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        yield Slip(f"no {name}", partial(_unset, model, name))
    for cap in _USUAL_CAPS:
        yield Slip(f"its logits capped at {cap}", partial(_capped, output_head(model), cap))
    yield Slip("its output head tied to its embeddings", partial(_tied, model))
    for names, biases in _biases(model).items():
        yield Slip(f"no bias in {names}", partial(_zeroed, biases))
    own = getattr(config, "sliding_window", None)
    sizes = {size + step for size in (*(2**power for power in range(3, 16)), own or 8) for step in (0, 1, -1)}
    for size in sorted(
        (size for size in sizes if size < longest), key=lambda size: (size.bit_count() > 1, size)
    ):
        yield Slip(f"a window of {size}", partial(_given, model, "attention_mask", partial(_band, size)))
    if own:
        yield Slip("no window", partial(_given, model, "attention_mask", partial(_band, longest)))


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or {}


def _scaled(module: Any, factor: float) -> Edits:
    if module is not None:
        yield module.register_forward_hook(lambda _, inputs, output: output * factor)


def _capped(head: Any, cap: int) -> Edits:
    if head is not None:
        yield head.register_forward_hook(lambda _, inputs, logits: cap * torch.tanh(logits / cap))


def _in_rope(model: Any, change: Callable[..., tuple[Tensor, Tensor]]) -> Edits:
    for source in {sys.modules[type(each).__module__] for each in model.modules()}:
        if rotate := getattr(source, "apply_rotary_pos_emb", None):
            yield mock.patch.object(source, "apply_rotary_pos_emb", partial(change, rotate))


def _reordered(
    pairs: int, rotate: Any, queries: Tensor, keys: Tensor, cos: Tensor, *rest: Any, **more: Any
) -> Any:
    rotated, every = cos.shape[-1], torch.arange(queries.shape[-1], device=queries.device)
    order = torch.cat([every[:rotated].view((2, -1)[::pairs]).T.flatten(), every[rotated:]])
    return rotate(queries[..., order], keys[..., order], cos, *rest, **more)


_paired, _unpaired = partial(_reordered, -1), partial(_reordered, 1)


def _shifted(
    sign: int, rotate: Any, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, **more: Any
) -> Any:
    queries, keys = rotate(queries, keys, cos, sin, **more)
    return rotate(queries, keys, cos[:, 1:2], sign * sin[:, 1:2], **more)[0], keys


def _plain_rope(model: Any, theta: float) -> Edits:
    yield from rotary_edits(model, lambda each: theta ** -(torch.arange(len(each)).to(each) / len(each)))
    for module in model.modules():
        if "attention_scaling" in vars(module):
            yield mock.patch.dict(vars(module), attention_scaling=1.0)


def _norm_offset(model: Any, offset: int) -> Edits:
    for module in model.modules():
        if "Norm" in type(module).__name__ and getattr(module, "weight", None) is not None:
            yield holding(module.weight, module.weight + offset)


def _activation(model: Any, name: str) -> Edits:
    for path, module in model.named_modules():
        if path.rpartition(".")[2] in ACTIVATIONS:
            yield mock.patch.object(module, "forward", ACT2FN[name].forward)


def _tiled_heads(model: Any) -> Edits:
    """Each query head goes where the key-value head that it would meet is."""
    for module in model.modules():
        if (group := getattr(module, "num_key_value_groups", 1)) > 1 and hasattr(module, "q_proj"):

            def moved(values: Tensor, shape: tuple[int, int], size: int = module.head_dim) -> Tensor:
                return torch.unflatten(values, -1, (*shape, size)).transpose(-2, -3).flatten(-3)

            yield module.q_proj.register_forward_hook(lambda _, given, q, n=group, to=moved: to(q, (n, -1)))
            yield module.o_proj.register_forward_pre_hook(
                lambda _, given, n=group, to=moved: to(given[0], (-1, n))
            )


def _unset(model: Any, name: str) -> Edits:
    for owner in (text_config(model), *model.modules()):
        if vars(owner).get(name):
            yield mock.patch.dict(vars(owner), {name: None})


def _tied(model: Any) -> Edits:
    head, table = (getattr(each, "weight", None) for each in (output_head(model), input_embeddings(model)))
    if head is not None and table is not None and head is not table and head.shape == table.shape:
        yield holding(head, table.data)


def _biases(model: Any) -> dict[str, list[Tensor]]:
    by_name: dict[str, list[Tensor]] = defaultdict(list)
    for path, weight in model.named_parameters():
        if path.endswith(".bias"):
            by_name[path.split(".")[-2]].append(weight)
    together = {
        "q_proj, k_proj and v_proj": [x for name in "qkv" for x in by_name.get(f"{name}_proj", ())],
        "any layer": [x for each in by_name.values() for x in each],
    }
    return together | by_name


def _zeroed(biases: list[Tensor]) -> Edits:
    return (holding(each, torch.zeros_like(each)) for each in biases)


def _given(model: Any, name: str, make: Callable[[int], Tensor]) -> Edits:
    def give(module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
        tokens = keywords["input_ids"]
        value = make(tokens.shape[1]).to(tokens.device)
        return arguments, keywords | {name: value.expand(len(tokens), *value.shape[1:])}

    yield model.register_forward_pre_hook(give, with_kwargs=True)


def _band(window: int, length: int) -> Tensor:
    seen = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    return torch.zeros(1, 1, length, length).masked_fill(~seen, torch.finfo(torch.float32).min)
