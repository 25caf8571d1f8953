"""A model and patches that a test can spoil by making a file in the current folder. Workers import this."""

import os
import signal
from pathlib import Path

import torch

from graphparity_modes.models.tiny import build_tiny


def model():
    """`upgraded` stands for a new library that changes every side alike; `retrained`, for new weights."""
    made = build_tiny("tiny:llama,layers=1")
    if Path("upgraded").exists():
        made.model.norm.variance_epsilon = 0.01
    if Path("retrained").exists():
        made.lm_head.weight.data[0, 0] += 1
    return made


def drawn():
    made = build_tiny("tiny:llama,layers=1")
    made.lm_head.weight.data.normal_(std=0.3)
    return made


def _scale_logits(model, factor):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * factor)


def harmless(model):
    _scale_logits(model, 1.0)


def skewed(model):
    _scale_logits(model, 1.05)


def faint(model):
    """Lost in half precision's rounding."""
    _scale_logits(model, 1.001)


def poisoned(model):
    _scale_logits(model, torch.nan)


def crashing(model):
    os.kill(os.getpid(), signal.SIGSEGV)


def counted(model):
    """As a reference, it leaves a line each time that one is computed."""
    with Path("references.log").open("a") as log:
        log.write("computed\n")
    _scale_logits(model, 1.0)


def sharper_logits(model):
    model.lm_head.register_forward_hook(lambda module, arguments, logits: 3 * logits)
