"""Gives each slot its request's adapter and images. They are tables, which a captured step reads anew."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphparity.base.inputs import Image
from graphparity.base.workload import Request, Workload
from graphparity_modes.inprocess.cache import SlotCache
from graphparity_modes.inprocess.lora import SLOT_TABLE, bank_of
from graphparity_modes.models.image_forms import ON_A_GRID
from graphparity_modes.models.images import image_arguments, pixel_arguments
from graphparity_modes.models.layers import unwrapped

# [slots, positions]: a row of the features, or 0 for text. The last position stands for all later ones.
IMAGE_ROWS, IMAGE_FEATURES = "image rows", "image features"
POSITION_SHIFTS = "position shifts"  # [3, slots, positions], for multimodal RoPE


def embedded(
    model: Any, tables: dict[str, Tensor], tokens: Tensor, positions: Tensor, slots: Tensor
) -> dict[str, Any]:
    """The step's arguments, with each image's features in the places of its tokens."""
    at = positions.clamp(0, tables[IMAGE_ROWS].shape[1] - 1)
    rows, text = tables[IMAGE_ROWS][slots].gather(1, at), unwrapped(model).get_input_embeddings()(tokens)
    merged = torch.where(rows[..., None] > 0, tables[IMAGE_FEATURES][rows], text)
    arguments = {"input_ids": None, "inputs_embeds": merged}
    if POSITION_SHIFTS in tables:
        shifts = tables[POSITION_SHIFTS][:, slots].gather(2, at.expand(3, -1, -1))
        arguments["position_ids"] = positions.clamp(min=0) + shifts
    return arguments


class SlotInputs:
    """The vision tower runs here, once for each image and outside the step, as it does in a server."""

    def __init__(self, model: Any, cache: SlotCache, workload: Workload | None) -> None:
        self._model, self._cache, self._bank = unwrapped(model), cache, bank_of(model)
        self.adapter_slots: dict[str, int] = {}  # the longest unused first
        self._encoded: dict[object, range] = {}  # each image's rows of the features
        if workload and workload.images:
            self._make_tables(workload)

    def _make_tables(self, workload: Workload) -> None:
        table, slots = self._model.get_input_embeddings(), self._cache.spare_slot + 1
        positions = 2 + max(image.end for image in workload.images)
        rows = 1 + sum(image.length for image in {replace(image, start=0) for image in workload.images})
        tables = {
            IMAGE_ROWS: torch.zeros(slots, positions, dtype=torch.long),
            IMAGE_FEATURES: torch.zeros(rows, table.embedding_dim, dtype=table.weight.dtype),
        }
        if self._model.config.model_type in ON_A_GRID:
            tables[POSITION_SHIFTS] = torch.zeros(3, slots, positions, dtype=torch.long)
        self._cache.add_inputs(tables)

    def seat(self, request: Request, slot: int, in_use: Collection[str | None]) -> bool:
        """Returns whether an adapter had to be loaded. None of those `in_use` makes room for it."""
        tables, name = self._cache.inputs, request.inputs.adapter
        is_new = name is not None and name not in self.adapter_slots
        if self._bank:
            tables[SLOT_TABLE][slot] = 1 + self.slot_of(name, in_use) if name else 0
        if IMAGE_ROWS in tables:
            self._place_images(request, slot)
        return is_new

    def slot_of(self, name: str, in_use: Collection[str | None]) -> int:
        assert self._bank
        if (slot := self.adapter_slots.pop(name, None)) is None:
            if (slot := len(self.adapter_slots)) == self._bank.slots:
                slot = self.adapter_slots.pop(next(each for each in self.adapter_slots if each not in in_use))
            self._bank.load(name, slot, self._cache.inputs)
        self.adapter_slots[name] = slot
        return slot

    def forget(self) -> None:
        """The weights have changed."""
        self._encoded.clear()

    def rows_of(self, image: Image) -> range:
        if (key := replace(image, start=0)) not in self._encoded:
            arguments = pixel_arguments(self._model, [image])
            features = torch.cat(
                [*self._model.get_image_features(**arguments, return_dict=True).pooler_output]
            )
            first = max((rows.stop for rows in self._encoded.values()), default=1)
            self._cache.inputs[IMAGE_FEATURES][first : first + len(features)] = features
            self._encoded[key] = range(first, first + len(features))
        return self._encoded[key]

    def _place_images(self, request: Request, slot: int) -> None:
        tables, images, device = self._cache.inputs, request.inputs.images, self._cache.device
        own, prompt = tables[IMAGE_ROWS][slot].zero_(), torch.tensor(request.prompt, device=device)
        for image in images:
            is_image = prompt[image.start : image.end] == self._model.config.image_token_id
            own[image.start : image.end][is_image] = torch.tensor(self.rows_of(image), device=device)
        if POSITION_SHIFTS in tables:
            tables[POSITION_SHIFTS][:, slot] = self.shifts(prompt, images, len(own)) if images else 0

    def shifts(self, prompt: Tensor, images: tuple[Image, ...], positions: int) -> Tensor:
        """[3, positions]: how far multimodal RoPE moves each. Text after the last image keeps its shift."""
        arguments = image_arguments(self._model, images, prompt[None])
        del arguments["pixel_values"]
        moved = self._model.model.get_rope_index(prompt[None], **arguments)[0][:, 0]
        at = torch.arange(positions, device=prompt.device).clamp(max=len(prompt) - 1)
        return torch.as_tensor(moved[:, at] - at)
