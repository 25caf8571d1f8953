"""What the GPU tests share. REHEARSE_GPU_TESTS=1 runs them on the CPU, and =sim on the simulator."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch

from checking import small_check

ROOT = Path(__file__).parents[2]
DEVICE = {"1": "cpu", "sim": "sim"}.get(os.environ.get("REHEARSE_GPU_TESTS"), "cuda")
ON_GPU = DEVICE == "cuda"
RECORDER = "ATen replay" if DEVICE == "cpu" else f"torch.{DEVICE}.{DEVICE.upper()}Graph"
DTYPES = ("float32", "bfloat16", "float16")

MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="no CUDA device"),
]
unrehearsed = pytest.mark.skipif(DEVICE == "cpu", reason="a CPU has nothing like it")


def given(*job, **jobs):
    """The test's `outcome` is what the job returns. With named jobs, it runs once for each."""
    jobs = jobs or {DEVICE: job[0]}
    return pytest.mark.parametrize("outcome", jobs.values(), ids=list(jobs), indirect=True)


def checking(mode, model="tiny:llama", **options):
    """A job: a small check, with no twin unless one is asked for."""
    return partial(small_check, mode, model, **{"device": DEVICE, "twin": False, **options})


def patch(name):
    return f'patch("gpu.doubles:{name}")'
