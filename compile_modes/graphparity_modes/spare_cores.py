"""When a candidate may work on a second core, and the fork that it does so in."""

import os
import sys

import torch

from graphparity.workers import serve
from graphparity.workers.lanes import allowed_at_once
from graphparity_modes import private
from graphparity_modes.site import Site


def has_spare_core(site: Site) -> bool:
    possible = site.may_fork and site.device.type == "cpu" and sys.platform == "linux"
    return possible and allowed_at_once(torch.get_num_threads()) > 1


def fork_quietly() -> int | None:
    """As os.fork, or None where the machine refuses."""
    try:
        process = os.fork()
    except OSError:
        return None
    if process == 0:
        serve.detach()
        private.forget_compile_threads()
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for stream in (1, 2):  # the worker's output is shown when it fails, and a fork's would mislead
            os.dup2(nowhere, stream)
    return process
