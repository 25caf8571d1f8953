"""A digest of a model's weights that no library version and no hardware changes.

A checkpoint is digested as files, so a loader that starts to misread it is a regression, not new weights.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache

from graphparity.base.case import Case
from graphparity.golden.record import Weights
from graphparity.workers.serve import heartbeat
from graphparity_modes.models.checkpoint import ADAPTER_WEIGHTS, base_of_adapter
from graphparity_modes.models.load import is_factory, is_seeded, load_model

_SINGLE = "model.safetensors"
_INDEX = f"{_SINGLE}.index.json"


def digest_weights(case: Case) -> Weights | None:
    if is_seeded(case.model) or is_factory(case.model):
        return _of_built_model(case)
    files = _checkpoint_files(case.model)
    if not files or not all(file.is_file() for file in files):
        return None
    return Weights(_combine(map(_of_file, files)))


def _of_built_model(case: Case) -> Weights:
    model, _ = load_model(
        case.model, case.dtype, torch.device("cpu"), case.trust_remote_code, case.round_all_weights
    )
    digests, squares = [], 0.0
    for weight in model.parameters():
        heartbeat()
        plain = weight if type(weight) is torch.nn.Parameter else weight.dequantize()
        values = plain.detach().float().contiguous()
        digests.append(hashlib.sha256(values.numpy().tobytes()).digest())
        squares += float(values.double().square().sum())
    if is_seeded(case.model):  # these are drawn without torch, and are the same everywhere
        return Weights(_combine(digests))
    drawn_on = f"torch {torch.__version__} on {torch.backends.cpu.get_cpu_capability()}"
    return Weights(_combine(digests), squares**0.5, drawn_on)


def _checkpoint_files(model: str) -> list[Path]:
    if Path(model).is_file():
        return [Path(model)]
    if base := base_of_adapter(model):
        return [*files, Path(model, ADAPTER_WEIGHTS)] if (files := _checkpoint_files(base)) else []
    folder = Path(model) if Path(model).is_dir() else _cached_folder(model)
    if folder is None:
        return []
    if (folder / _SINGLE).exists() or not (folder / _INDEX).exists():
        return [folder / _SINGLE]
    return [folder / name for name in set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())]


def _cached_folder(hub_id: str) -> Path | None:
    try:
        config = try_to_load_from_cache(hub_id, "config.json")
    except ValueError:  # a server's name for its model need not be a hub id
        return None
    return Path(config).parent if isinstance(config, str) else None


def _of_file(path: Path) -> bytes:
    heartbeat()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _combine(digests: Iterable[bytes]) -> str:
    """Hash the digests in sorted order, so that names and order do not affect the result."""
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
