"""Patches that strike one rank only."""

import os
import signal
import time
from pathlib import Path

import torch.distributed as dist


def _in_decode_on_last_rank(model, act):
    Path(f"rank-{os.getpid()}").touch()
    decodes = []

    def before(module, inputs):
        if inputs[0].shape == (3, 1) and dist.get_rank() == dist.get_world_size() - 1:
            decodes.append(1)
            if len(decodes) == 2:
                act()

    model.get_input_embeddings().register_forward_pre_hook(before)


def start_ranks_as_on_a_gpu():
    from graphparity_modes.parallel import ranks

    ranks.start_method = lambda device: "spawn"


def die(model):
    _in_decode_on_last_rank(model, lambda: os.kill(os.getpid(), signal.SIGKILL))


def hang(model):
    _in_decode_on_last_rank(model, lambda: time.sleep(3600))


def fail(model):
    _in_decode_on_last_rank(model, lambda: 1 / 0)


def fail_in_nccl(model):
    def act():
        raise RuntimeError("NCCL error: unhandled system error")

    _in_decode_on_last_rank(model, act)


def drift_after_the_last_collective(model):
    """With a head that stays whole, so that rank 0's own logits are right."""
    head, forward = model.lm_head, model.lm_head.forward
    scale = 1.01 if dist.get_rank() == 1 else 1.0
    head.forward = lambda hidden: forward(hidden) * scale


def fail_while_rank_0_is_stuck(model):
    """As under NCCL, where a collective does not notice that a peer has gone."""
    stuck = dist.get_rank() == 0
    model.register_forward_pre_hook(lambda *_: time.sleep(3600) if stuck else 1 / 0)
    Path(f"rank-{os.getpid()}").touch()
