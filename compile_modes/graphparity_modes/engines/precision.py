"""Keeps an engine's float32 exact. It imports no torch, so it serves a launched server too."""

import os

_TRITON = "TRITON_F32_DEFAULT"  # on NVIDIA, `tl.dot` otherwise rounds float32 to TF32


def exact_float32() -> dict[str, str]:
    """Set it for this worker and its children, unless the user has. Returns it for the provenance."""
    return {"triton_float32": os.environ.setdefault(_TRITON, "ieee")}
