"""Keeps tensors in a file, so that a recording takes no memory and another worker can read it."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor


@dataclass(frozen=True)
class Kept:
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Spool:
    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b")
        self._offsets: dict[bytes, int] = {}  # by digest: one module's output is often the next one's input

    def put(self, tensor: Tensor) -> Kept:
        content = (
            tensor.detach()
            .cpu()
            .flatten()
            .clone(memory_format=torch.contiguous_format)
            .view(torch.uint8)
            .numpy()
            .data
        )
        if (digest := hashlib.sha256(content).digest()) not in self._offsets:
            self._offsets[digest] = self._file.seek(0, os.SEEK_END)
            self._file.write(content)
            self._file.flush()
        return Kept(self._offsets[digest], tuple(tensor.shape), tensor.dtype)

    def get(self, kept: Kept) -> Tensor:
        tensor = torch.empty(kept.shape, dtype=kept.dtype)
        self._file.seek(kept.offset)
        self._file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor
