"""The switches that let a GPU compute more coarsely than a tensor's dtype says.

torch has two interfaces to TF32, and the older one raises when it is read after the newer one disagreed with
it. So provenance reads only the newer one.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_cuda: Any = torch.backends.cuda
_cudnn: Any = torch.backends.cudnn

_TF32 = {"matmul_tf32": _cuda.matmul, "conv_tf32": _cudnn.conv, "rnn_tf32": _cudnn.rnn}
# With the values that torch starts with, which are what a model is served with.
_HALF = {
    "fp16_reduced_precision_reduction": True,
    "bf16_reduced_precision_reduction": True,
    "fp16_accumulation": False,
}
_TRITON = "TRITON_F32_DEFAULT"  # where it is not set, tl.dot uses TF32
_DRIVER = "NVIDIA_TF32_OVERRIDE"  # NVIDIA's libraries read it themselves


def settle_precision(exact: bool) -> None:
    """Turn TF32 off for the worker's whole life: with it, float32's noise is that of half precision.

    `exact` also makes every half-precision reduction run in float32.
    """
    # The older interface sets both, so that a model's own code can still read either.
    torch.set_float32_matmul_precision("highest")
    _cudnn.allow_tf32 = False
    for switch in _TF32.values():
        switch.fp32_precision = "ieee"
    for name, usual in _HALF.items():
        setattr(_cuda.matmul, f"allow_{name}", usual and not exact)
    _cuda.allow_fp16_bf16_reduction_math_sdp(False)
    if exact or _TRITON not in os.environ:
        os.environ[_TRITON] = "ieee"


@contextmanager
def exact_precision() -> Iterator[None]:
    """Turn off TF32 and reduced-precision reductions for a while, then restore the caller's settings."""
    with ExitStack() as stack:
        with suppress(RuntimeError):  # the caller uses the newer interface
            if _cudnn.allow_tf32:
                stack.callback(setattr, _cudnn, "allow_tf32", True)
                _cudnn.allow_tf32 = False
        for switch in _TF32.values():
            if switch.fp32_precision == "tf32":
                stack.callback(setattr, switch, "fp32_precision", "tf32")
                switch.fp32_precision = "ieee"
        for name in (f"allow_{name}" for name in _HALF):
            if getattr(_cuda.matmul, name):
                stack.callback(setattr, _cuda.matmul, name, True)
                setattr(_cuda.matmul, name, False)
        stack.callback(_cuda.allow_fp16_bf16_reduction_math_sdp, _cuda.fp16_bf16_reduction_math_sdp_allowed())
        _cuda.allow_fp16_bf16_reduction_math_sdp(False)
        yield


def precision_now() -> dict[str, Any]:
    """The current precision settings, for a result's provenance."""
    return {
        **{name: switch.fp32_precision == "tf32" for name, switch in _TF32.items()},
        **{name: getattr(_cuda.matmul, f"allow_{name}") for name in _HALF},
        "math_attention_in_half": _cuda.fp16_bf16_reduction_math_sdp_allowed(),
        "triton_dot": os.environ.get(_TRITON, "tf32"),
        **({_DRIVER: os.environ[_DRIVER]} if _DRIVER in os.environ else {}),
    }
