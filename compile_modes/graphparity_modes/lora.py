"""Public: lets a batched LoRA kernel compute the adapters' updates."""

from graphparity_modes.inprocess.lora import LoraStep, use_lora_kernel

__all__ = ["LoraStep", "use_lora_kernel"]
