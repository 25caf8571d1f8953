"""Patches and ops whose faults need a GPU. Workers import this file."""

import torch

from user_code import fused_norm

CALLS = []


@torch.library.custom_op("graphparity_tests::wrong_in_a_graph", mutates_args=())
def wrong_in_a_graph(x: torch.Tensor) -> torch.Tensor:
    """A copy, unless a CUDA graph records it."""
    return x * (1.25 if x.is_cuda and torch.cuda.is_current_stream_capturing() else 1.0)


wrong_in_a_graph.register_fake(torch.empty_like)


def wrong_when_replayed(model):
    model.model.norm.register_forward_hook(lambda module, inputs, output: wrong_in_a_graph(output))


def writes_to_a_tensor_that_may_move(model):
    """Inductor makes no CUDA graph of such a step."""
    CALLS.append(torch.zeros(1, device=model.device))

    def count(module, inputs, output):
        CALLS[0].add_(1)

    model.model.norm.register_forward_hook(count)


def warms_up_for_ever(model):
    """Inductor then replays nothing, and counts no skip."""
    from torch._inductor import config

    config.triton.force_cudagraphs_warmup = True
    fused_norm(model)


def turns_tf32_on(model):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    fused_norm(model)


def copy_from_host(model):
    model.model.norm.register_forward_hook(lambda _, args, out: out * torch.tensor([1.0], device=out.device))


def batched_experts(model):
    model.set_experts_implementation("batched_mm")
