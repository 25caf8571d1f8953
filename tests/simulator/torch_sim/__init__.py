"""A simulated accelerator, `--device sim`. With tests/simulator on PYTHONPATH, torch loads it as a plugin.

SIM_LIBRARY is what `build` made. SIM_BYTES is each device's memory. SIM_NO_FLOAT64 takes that dtype away.
"""


def load() -> None:
    import torch

    from torch_sim import backend

    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", backend)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
