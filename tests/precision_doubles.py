"""What users' code does to a process's precision. Workers import this file."""

import os

import torch

from graphparity_modes.machine.precision import exact_precision, precision_now


def coarse_by_the_older_interface():
    torch.set_float32_matmul_precision("high")
    _coarse_halves()


def coarse_by_the_newer_interface():
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.fp32_precision = "tf32"
    _coarse_halves()


def _coarse_halves():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    os.environ["TRITON_F32_DEFAULT"] = "tf32x3"


def inside_and_after_exact_precision():
    with exact_precision():
        inside = precision_now()
    return inside, precision_now()


def read_the_older_interface():
    backends = torch.backends
    return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
