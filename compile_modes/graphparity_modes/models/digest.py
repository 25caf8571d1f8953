"""A digest of a model's weights that no library version and no hardware changes.

A checkpoint is digested as files, so a loader that starts to misread it is a regression, not new weights.
"""

import hashlib
import json
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers.integrations
from huggingface_hub import try_to_load_from_cache

import graphparity
import graphparity_modes
from graphparity.base.dotted import is_installed, loaded_files, read_source, sources_under
from graphparity.case import Case
from graphparity.flow.own_code import has_loaded_own_code
from graphparity.runner import RunSpec
from graphparity.store.fields import Weights
from graphparity.store.shelf import file_digest
from graphparity.workers.serve import heartbeat
from graphparity_modes.models.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, base_of_adapter
from graphparity_modes.models.load import is_factory, is_seeded, load_model, load_skeleton

_SINGLE = "model.safetensors"
_INDEX = f"{_SINGLE}.index.json"


def digest_weights(case: Case) -> Weights | None:
    if (own := _of_model(case)) is None or not (adapters := _of_adapters(case)):
        return own
    return Weights(_combine([own.digest.encode(), *adapters]))


def _of_adapters(case: Case) -> list[bytes]:
    files = (Path(folder, name) for folder in case.adapter for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
    return [_of_file(file) for file in files if file.is_file()]


def _of_model(case: Case) -> Weights | None:
    if is_seeded(case.model) or is_factory(case.model):
        return _of_built_model(case)
    files = checkpoint_files(case.model)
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


def checkpoint_files(model: str) -> list[Path]:
    if Path(model).is_file():
        return [Path(model)]
    if base := base_of_adapter(model):
        return [*files, Path(model, ADAPTER_WEIGHTS)] if (files := checkpoint_files(base)) else []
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
    return file_digest(path)


def _combine(digests: Iterable[bytes]) -> str:
    """Hash the digests in sorted order, so that names and order do not affect the result."""
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def fingerprint(case: Case) -> dict[str, Any] | None:
    """None if its weights are unknown, or if code of the user's is loaded and it was not asked to be kept."""
    if has_loaded_own_code() and not case.cache:
        return None
    # A seeded model's weights follow from its config and our own code.
    weights = case.model if is_seeded(case.model) else digest_weights(case)
    if weights is None:
        return None
    for part in case.reference.parts:
        part.preflight(RunSpec(case, case.reference, role="reference"))  # it imports its code
    model = None if Path(case.model).is_file() else load_skeleton(case.model, case.trust_remote_code)
    adapter = Path(case.model, ADAPTER_CONFIG).read_text() if base_of_adapter(case.model) else None
    return {
        "weights": [weights, [each.hex() for each in _of_adapters(case)]],
        "config": [model and model.config.to_json_string(use_diff=False), adapter],
        "code": _code(),
        "packages": sorted({each.name for folder in sys.path for each in Path(folder).glob("*.*-info")}),
        "processor": _processor(),
    }


def _code() -> list[str]:
    """Digests of all loaded Python, and of packages that import late. Installed files get edited too."""
    paths = {Path(file) for file in loaded_files() if file.endswith(".py") or not is_installed(file)}
    for package in (graphparity, graphparity_modes, transformers.integrations):
        paths |= set(sources_under(Path(package.__path__[0])))
    return sorted(hashlib.sha256(read_source(path) or b"").hexdigest() for path in paths)


def _processor() -> str:
    named = re.search(r"model name.*", (read_source(Path("/proc/cpuinfo")) or b"").decode(errors="replace"))
    return f"{platform.machine()} {named[0] if named else platform.processor()}"
