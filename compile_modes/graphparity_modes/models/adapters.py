"""LoRA adapters as plain matrices: read from a PEFT folder, or drawn from a seed."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from graphparity.base.inputs import SEEDED_ADAPTER
from graphparity.errors import CouldNotRun, UsageError, first_line
from graphparity_modes.models.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from graphparity_modes.models.layers import decoder_layers, for_this_thread, unwrapped
from graphparity_modes.models.seeded import unit_noise

# By the linear layer's name: A [rank, inputs] and B [outputs, rank]. B holds the adapter's scale too.
Adapter = dict[str, tuple[Tensor, Tensor]]

_RANKS, _GAIN = (8, 4, 16), 0.15  # a seeded adapter moves each layer's output by about this share
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_TARGETS = re.compile(r"\.(\w*(attn|attention)\.\w+|mlp\.(gate|up|down)_proj)$")
_NOT_PLAIN = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")


def read_adapter(name: str, model: Any) -> Adapter:
    sizes = {path: size for path, layer in unwrapped(model).named_modules() if (size := _size_of(layer))}
    if name.startswith(SEEDED_ADAPTER) and (number := name.removeprefix(SEEDED_ADAPTER)).isdecimal():
        return _seeded(int(number), model, sizes)
    adapter = _from_folder(name)
    for path, (a, b) in adapter.items():
        if sizes.get(path) != (a.shape[1], b.shape[0]):
            raise UsageError(
                f"the adapter {name} does not fit the model, at {path}; name its own base as MODEL"
            )
    return adapter


def _size_of(layer: Any) -> tuple[int, int] | None:
    """Its inputs and outputs."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return (layer.nx, layer.nf) if type(layer).__name__ == "Conv1D" else None


def _seeded(number: int, model: Any, sizes: dict[str, tuple[int, int]]) -> Adapter:
    """Its values are exact in bfloat16, so that every side has the same."""
    rank = _RANKS[number % len(_RANKS)]
    layers = tuple(f"{name}." for name in decoder_layers(unwrapped(model)))

    def drawn(label: str, rows: int, columns: int, gain: float) -> Tensor:
        noise = unit_noise(f"adapter {number}:{label}", torch.Size((rows, columns)))
        return (noise * gain / math.sqrt(columns)).bfloat16().float()

    adapter = {
        path: (drawn(f"{path}.A", rank, inputs, 1.0), drawn(f"{path}.B", outputs, rank, _GAIN))
        for path, (inputs, outputs) in sizes.items()
        if path.startswith(layers) and _TARGETS.search(path)
    }
    if not adapter:
        raise CouldNotRun(
            "the model has no attention or MLP projection for a seeded adapter; give --adapter DIR"
        )
    return adapter


def _from_folder(name: str) -> Adapter:
    try:
        config = json.loads(Path(name, ADAPTER_CONFIG).read_bytes())
        tensors = load_file(Path(name, ADAPTER_WEIGHTS))
        halves = {
            (found[1], found[2]): x.float() for key, x in tensors.items() if (found := _KEY.fullmatch(key))
        }
        if not halves or len(halves) < len(tensors) or any(map(config.get, _NOT_PLAIN)):
            raise UsageError(
                f"the adapter {name} is more than a plain LoRA on linear layers; check it as MODEL"
            )
        adapter = {}
        for path in dict.fromkeys(path for path, _ in halves):
            a, patterns = halves[path, "A"], (config.get("alpha_pattern") or {}).items()
            alphas = [alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", path)]
            scale = [*alphas, config["lora_alpha"]][0] / len(a) ** (0.5 if config.get("use_rslora") else 1)
            adapter[path] = a, halves[path, "B"] * scale
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError, re.error) as error:
        raise UsageError(
            f"the adapter {name} cannot be read ({first_line(error)[:160]}); "
            f"give a folder with PEFT's {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}"
        ) from None
    return adapter


def folder_of(name: str, model: Any, scratch: Path) -> str:
    """A folder that PEFT or an engine can load. A user's own is given as it is."""
    adapter = read_adapter(name, model)
    if not name.startswith(SEEDED_ADAPTER):
        return name
    (folder := scratch / name.replace(":", "_")).mkdir(exist_ok=True)
    halves = {
        f"base_model.model.{path}.lora_{half}.weight": x
        for path, pair in adapter.items()
        for half, x in zip("AB", pair, strict=True)
    }
    save_file(halves, folder / ADAPTER_WEIGHTS)
    rank = rank_of(adapter)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(adapter)}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    return str(folder)


def rank_of(adapter: Adapter) -> int:
    return max(len(a) for a, _ in adapter.values())


@contextmanager
def applied(adapter: Adapter, model: Any) -> Iterator[None]:
    """One adapter for all rows, the plainest way."""

    def add(a: Tensor, b: Tensor, layer: Any, arguments: Any, output: Tensor) -> Any:
        return output + arguments[0] @ a.to(output).T @ b.to(output).T

    with ExitStack() as undo:
        for path, pair in adapter.items():
            undo.enter_context(
                unwrapped(model)
                .get_submodule(path)
                .register_forward_hook(for_this_thread(partial(add, *pair)))
            )
        yield
