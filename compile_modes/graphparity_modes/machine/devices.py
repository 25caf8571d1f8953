"""Whether this machine has the device and the versions that a check needs. It imports torch late."""

from importlib.metadata import PackageNotFoundError, version

from graphparity.errors import Unavailable, UsageError

OLDEST = {"torch": (2, 11), "transformers": (5, 17)}


def require_versions() -> None:
    for package, oldest in OLDEST.items():
        try:
            found = version(package)
        except PackageNotFoundError:
            found = None
        if found is None or tuple(map(int, found.split(".")[:2])) < oldest:
            needed = f"{package} {oldest[0]}.{oldest[1]} or later"
            raise Unavailable(f"in-process modes need {needed}, and found {found or 'none'}; install it")


def require_device(name: str) -> None:
    import torch

    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(
            f"unknown device {name!r}; use cpu, cuda, cuda:1 or another that torch names"
        ) from None
    if device.type == "cpu":
        return
    backend = getattr(torch, device.type, None)
    if not (backend and backend.is_available() and (device.index or 0) < backend.device_count()):
        raise Unavailable(f"this machine has no {name} device that torch {torch.__version__} can use")


def try_device(name: str) -> None:
    """Raise if this process cannot use a device that a new one perhaps could."""
    import torch

    if name.startswith("cuda") and not torch.backends.cuda.is_built():
        return
    torch.ones(1, device=name).add(1).item()


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()
