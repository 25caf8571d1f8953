"""Patches and models that show which workers are alive together. They meet in the current folder."""

import os
import time
from pathlib import Path

import psutil

from graphparity_modes.models.tiny import build_tiny


def left(model):
    meet("left", "right", model)


def right(model):
    meet("right", "left", model)


def meet(own, other, model):
    Path(own).touch()
    wait_for(other)
    model.lm_head.register_forward_hook(lambda module, inputs, output: output * 1.0)


def wait_for(name):
    deadline = time.monotonic() + 120
    while not Path(name).exists():
        assert time.monotonic() < deadline, f"{name} never came"
        time.sleep(0.02)


def hangs(model):
    Path("draft").write_text(str(os.getpid()))
    Path("draft").rename("hanging")
    time.sleep(3600)


def refuses(model):
    wait_for("hanging")
    return print


def lonely_model():
    log = Path("loaded")
    earlier = log.read_text() if log.exists() else ""
    assert not any(psutil.pid_exists(int(pid)) for pid in earlier.split()), "another side is in memory"
    log.write_text(f"{earlier} {os.getpid()}")
    return build_tiny("tiny:llama")
