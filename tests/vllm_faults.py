"""Worker extensions that put a fault into the real vLLM as it loads them."""


def _mended_lora():
    """On a CPU, a token with no adapter gets the last slot's (vllm#48421)."""
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    def shrink(inputs, weights, output, indices, scaling=1.0):
        original(inputs * (indices >= 0)[:, None], weights, output, indices, scaling)

    original = lora_ops.bgmv_shrink
    lora_ops.bgmv_shrink = punica_cpu.bgmv_shrink = shrink


def _stale_lora_table():
    _mended_lora()
    from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase

    original, first = PunicaWrapperBase._update_base_metadata, {}

    def update(wrapper, mapping, slots, *sizes):
        """The table of slots is memoised by the adapters that it holds."""
        return original(wrapper, mapping, first.setdefault(frozenset(slots), list(slots)), *sizes)

    PunicaWrapperBase._update_base_metadata = update


def _penalties_on_other_rows():
    from vllm.v1.sample import sampler

    original = sampler.apply_all_penalties
    sampler.apply_all_penalties = lambda *values: original(*values[:-1], [*values[-1][1:], values[-1][0]])


_FAULTS = {
    "MendedLora": _mended_lora,
    "StaleLoraTable": _stale_lora_table,
    "PenaltiesOnOtherRows": _penalties_on_other_rows,
}


def __getattr__(name):
    if name not in _FAULTS:
        raise AttributeError(name)
    _FAULTS.pop(name)()
    return globals().setdefault(name, type(name, (), {}))
