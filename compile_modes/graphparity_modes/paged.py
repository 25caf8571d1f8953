"""Public: how a patch puts a paged-attention kernel into a model."""

from graphparity_modes.inprocess.paged_kernel import PagedStep, use_paged_attention

__all__ = ["PagedStep", "use_paged_attention"]
