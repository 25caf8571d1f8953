"""A request's adapter and images, in the forms that vLLM takes."""

from importlib import import_module
from pathlib import Path
from typing import Any

from graphparity.case import Case
from graphparity.workloads.inputs import ADAPTERS_AT_ONCE
from graphparity_modes.engines.driving import Ask
from graphparity_modes.models.image_forms import TILED

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that it takes as the largest


def lora_requests(case: Case, scratch: Path) -> tuple[dict[str | None, Any], dict[str, Any]]:
    """A LoRARequest for each name, and the keys that let `LLM` serve them from few slots."""
    from graphparity_modes.models.adapters import folder_of, rank_of, read_adapter
    from graphparity_modes.models.load import load_outline

    model, kind = load_outline(case)[0], import_module("vllm.lora.request").LoRARequest
    rank = max(rank_of(read_adapter(name, model)) for name in case.adapter_names)
    requests: dict[str | None, Any] = {
        name: kind(name, number, folder_of(name, model, scratch))
        for number, name in enumerate(case.adapter_names, 1)
    }
    largest = next((each for each in _RANKS if each >= rank), rank)
    return requests, {"enable_lora": True, "max_loras": ADAPTERS_AT_ONCE, "max_lora_rank": largest}


def prompt_of(ask: Ask, config: Any) -> dict[str, Any]:
    """Each image gets one placeholder, which vLLM's own processor expands again."""
    if not (images := ask.inputs.images):
        return {"prompt_token_ids": list(ask.prompt)}
    ids, picture = list(ask.prompt), import_module("PIL.Image").fromarray
    for image in reversed(images):
        ids[image.start : image.end] = [config.image_token_id]
    # Each image has a size that the tower takes as it is.
    options = {"size": {"longest_edge": images[0].width}} if config.model_type in TILED else {}
    pictures = [picture(image.pixels()) for image in images]
    return {"prompt_token_ids": ids, "multi_modal_data": {"image": pictures}, "mm_processor_kwargs": options}


def count_whole_images(config: Any) -> None:
    """transformers counts no patch for an image that is not split, and vLLM then drops its pixels."""
    if getattr(config, "model_type", "") in TILED:
        info = import_module("vllm.model_executor.models.idefics3").Idefics3ProcessingInfo
        count = info.get_num_patches
        info.get_num_patches = lambda *args, **kwargs: max(1, count(*args, **kwargs))
