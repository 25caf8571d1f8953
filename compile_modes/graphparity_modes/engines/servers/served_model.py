"""Whether a server serves MODEL, by its entry in /v1/models and by the command that launched it."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

Card = dict[str, Any]

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_HUB_CACHE = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/[^/]+/?$")
_GGUF_ENDING = re.compile(r"([-.](gguf|b?f16|f32|i?q\d\w*))+(:\w+)?$")
_MODEL_FLAGS = ("-m", "--model", "--model-path", "--model_path", "-hf", "--hf-repo")


def served_as(card: Card) -> str:
    """The name by which a server knows a model, and the weights behind it if it names others."""
    return f"{card['id']} ({root})" if (root := card.get("root")) and root != card["id"] else str(card["id"])


def lists(card: Card, model: str, command: Sequence[str]) -> bool:
    """Whether the entry itself says that it is this model."""
    return _same(_root(card), model) or (_same(card["id"], model) and not _denies(card, model, command))


def was_launched_on(card: Card, model: str, command: Sequence[str]) -> bool:
    """Whether the command loads this model under any name, or a GGUF file that the user chose for it."""
    words = [piece for word in command for piece in word.split("=", 1)]
    loaded = [
        word for before, word in pairwise(words) if before in _MODEL_FLAGS or not before.startswith("-")
    ]
    chosen = any(_same(word, model) or word.lower().endswith(".gguf") for word in loaded)
    return chosen and not _denies(card, model, command)


def _denies(card: Card, model: str, command: Sequence[str]) -> bool:
    """Whether its weights are another hub model's. A folder's name may be anything, and so may an alias."""
    root = _root(card)
    alias = root == card["id"] and any(word.rpartition("=")[2] == root for word in command)
    return _is_hub_id(root) and _is_hub_id(model) and not _same(root, model) and not alias


def _root(card: Card) -> str:
    return str(card.get("root") or card["id"])


def _same(one: str, other: str) -> bool:
    """Two hub ids must agree in full. A folder or a file is known by its last name."""
    if one == other or (_exists(one) and _exists(other)):
        return Path(one).resolve() == Path(other).resolve()
    one, other = ("/".join(found.groups()) if (found := _HUB_CACHE.search(n)) else n for n in (one, other))
    if _is_hub_id(one) and _is_hub_id(other):
        return one.lower() == other.lower()
    names = [Path(name).name.lower() for name in (one, other)]
    if not all(name.endswith(".gguf") for name in names):  # two files of one model may hold other weights
        names = [_GGUF_ENDING.sub("", name) for name in names]
    return names[0] == names[1]


def _exists(name: str) -> bool:
    return os.access(name, os.F_OK)  # Path.exists raises on a word that is too long for a path


def _is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not name.lower().endswith("gguf") and not _exists(name)
