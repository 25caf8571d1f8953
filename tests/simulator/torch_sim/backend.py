"""`torch.sim`: the part of `torch.cuda`'s interface that a plugin has."""

import ctypes
import os
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_library = ctypes.CDLL(os.environ["SIM_LIBRARY"])
_library.sim_live.restype = _library.sim_peak.restype = ctypes.c_int64
_BYTES = int(os.environ.get("SIM_BYTES", 80 << 30))
_library.sim_limit(ctypes.c_int64(_BYTES))

# A GPU counts integers with histc and the CPU does not. transformers relies on that.
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("histc", lambda x, *args, **kwargs: x.cpu().float().histc(*args, **kwargs).to(x), "PrivateUse1")


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return 2


def current_device():
    return _library.sim_current()


def set_device(device):
    _library.sim_set(_index(device))


def synchronize(device=None):
    pass


def empty_cache():
    pass


def get_device_name(device=None):
    return "simulated"


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def memory_allocated(device=None):
    return _library.sim_live(_index(device))


def max_memory_allocated(device=None):
    return _library.sim_peak(_index(device))


def mem_get_info(device=None):
    return _BYTES - memory_allocated(device), _BYTES


def _dice(device=None):
    return torch.ops.simulator.generator(_index(device))


def manual_seed(seed):
    _dice().manual_seed(seed)


def manual_seed_all(seed):
    _dice(0).manual_seed(seed), _dice(1).manual_seed(seed)


def get_rng_state(device=None):
    return _dice(device).get_state()


def set_rng_state(state, device=None):
    _dice(device).set_state(state)


def current_stream(device=None):
    return Stream(device)


def stream(_):
    return nullcontext()


def is_current_stream_capturing():
    return bool(_capturing)


@contextmanager
def device(to):
    before = current_device()
    set_device(to)
    try:
        yield
    finally:
        set_device(before)


class Stream:
    def __init__(self, device=None):
        self.index = _index(device)

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


_capturing = []


class SIMGraph(TorchDispatchMode):
    """As with CUDA: host work is frozen, a wait is refused, and a capture computes nothing."""

    def __init__(self):
        super().__init__()
        self.calls, self.before, self.index = [], {}, 0

    def pool(self):
        return (0, 1)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        here = [tensor for tensor in given if tensor.device.type == "sim"]
        named = {
            **dict(zip((formal.name for formal in func._schema.arguments), args, strict=False)),
            **kwargs,
        }
        written = [
            named.get(f.name) for f in func._schema.arguments if f.alias_info and f.alias_info.is_write
        ]
        for tensor in tree_leaves(written):
            if tensor is not None and tensor.device.type == "sim":
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in self.before:
                    self.before[storage.data_ptr()] = (
                        storage,
                        ctypes.string_at(storage.data_ptr(), storage.nbytes()),
                    )
        output = func(*args, **kwargs)
        made = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        touched = [tensor for tensor in given + made if tensor.device.type == "sim"]
        if not touched:
            return output
        copies = func._schema.name in ("aten::copy_", "aten::_to_copy", "aten::to")
        crosses = any(tensor.is_cpu and (tensor.dim() or copies) for tensor in given + made)
        masked = (
            any(t.dtype == torch.bool for t in given[1:]) if func is torch.ops.aten.index.Tensor else True
        )
        shaped = torch.Tag.dynamic_output_shape in func.tags and masked and kwargs.get("output_size") is None
        fresh = func is torch.ops.aten.lift_fresh.default
        if crosses or shaped or fresh or (here and torch.Tag.data_dependent_output in func.tags):
            raise RuntimeError(f"operation not permitted when stream is capturing: {func}")
        if any(tensor.device.index != self.index for tensor in touched):
            return output  # it ran on another device's stream, once, and is in no graph
        frozen = tree_map_only(torch.Tensor, lambda t: t.clone() if t.is_cpu else t.detach(), (args, kwargs))
        held = {tensor.untyped_storage().data_ptr() for tensor in here}
        self.calls.append(
            (func, *frozen, [None if t.untyped_storage().data_ptr() in held else t.detach() for t in made])
        )
        return output

    def undo(self):
        for storage, content in self.before.values():
            ctypes.memmove(storage.data_ptr(), content, len(content))
        for *_, made in self.calls:
            for storage in (tensor.untyped_storage() for tensor in made if tensor is not None):
                ctypes.memset(storage.data_ptr(), 0x7F, storage.nbytes())
        self.before = {}

    def replay(self):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode():
            for func, args, kwargs, made in self.calls:
                now = [leaf for leaf in tree_leaves(func(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
                for old, new in zip(made, now, strict=True):
                    if old is not None:
                        old.copy_(new)


@contextmanager
def graph(recording, pool=None, stream=None):
    recording.index = stream.index if stream else current_device()
    _capturing.append(recording)
    try:
        with recording:
            yield
    finally:
        _capturing.pop()
        recording.undo()
