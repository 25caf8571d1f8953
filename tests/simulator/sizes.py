"""Counts what crosses between devices. It needs SIM_BYTES=3800000, and prints one JSON object."""

import gc
import json
from collections import Counter

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from graphparity.base.sampling import Sampling
from graphparity.base.workload import Batch, Request, Workload
from graphparity.stats.reading import bounds
from graphparity.trace import Guide
from graphparity_modes.models.load import load_model
from graphparity_modes.models.placement import waiting_places
from graphparity_modes.oracle.alterations import widen
from graphparity_modes.oracle.passes import Passes, probing

DEVICE, CPU = torch.device("sim:0"), torch.device("cpu")
WORKLOAD = Workload(tuple(Batch((Request(tuple(range(5, 5 + length)), 1),)) for length in (3, 6, 12, 24)))
GUIDE = Guide(np.arange(5), np.zeros(4, int), np.arange(20).reshape(4, 5))


class ToHost(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and output.is_cpu and not args[0].is_cpu:
            self.bytes += output.nbytes
        return output


def oracle_s_run(name, device):
    """Where the layers lie, how often each matrix is copied to another device, and the numbers."""
    model = load_model(name, "bfloat16", device, False)[0]
    widen(model, torch.float32, device)
    passes, copies, to = Passes(model, device, WORKLOAD, GUIDE, probing(GUIDE, 5)), Counter(), torch.Tensor.to
    shapes = {tuple(sorted(weight.shape)) for weight in model.parameters() if weight.ndim > 1}

    def counted(tensor, *args, **kwargs):
        moved = to(tensor, *args, **kwargs)
        if moved.device != tensor.device and tuple(sorted(tensor.shape)) in shapes:
            copies[tensor.data_ptr()] += 1
        return moved

    torch.Tensor.to = counted
    try:
        trace = passes.run("")
    finally:
        torch.Tensor.to = to
    return {"places": waiting_places(model), "copies": sorted(set(copies.values()))}, trace.probe_logprobs


torch.set_grad_enabled(False)
found = {}
for label, taken in (("two devices", 0), ("the second is busy", 500_000)):
    gc.collect()
    name, another_s_memory = "tiny:llama,layers=48", torch.empty(taken, dtype=torch.uint8, device="sim:1")
    found[label], numbers = oracle_s_run(name, DEVICE)
    found[label]["error"] = float(np.abs(numbers - oracle_s_run(name, CPU)[1]).max())
logits = torch.randn(1, 128_000).mul(4).to(DEVICE)
with ToHost() as traffic:
    bounds(logits, np.array([7]), Sampling(0.8, top_p=0.9))
print(json.dumps(found | {"bytes a token": traffic.bytes}))
