"""Checks that can refuse a run before any weights load. `graphparity doctor` runs them too."""

import shutil
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version

from graphparity.case import Case
from graphparity.errors import Unavailable, UsageError
from graphparity.mode import Stage
from graphparity.runner import RunSpec
from graphparity_modes.machine.versions import require_versions

_MODES = ("compile", "graph", "export", "export(aot=True)", "ngram", "tp(size=2)", "serve")
_PACKAGES = {
    "torch": "torch",
    "transformers": "transformers",
    "torchao": "graphparity[quantization]",
    "triton": "graphparity[triton]",
    "hypothesis": "graphparity[ops]",
    "vllm": "vllm",
}


def preflight(spec: RunSpec) -> None:
    if not spec.mode.at(Stage.ENGINE):
        require_versions()
        from graphparity_modes.machine.devices import require_device

        require_device(spec.case.device)
        if spec.case.quantization is not None:
            from graphparity_modes.quantization import require_scheme

            require_scheme(spec.case.quantization, spec.case.device)
    for part in spec.mode.parts:
        part.preflight(spec)
    if not spec.mode.at(Stage.ENGINE):
        from graphparity_modes.planning import require_room

        require_room(spec)


def examine(device: str) -> list[tuple[str, bool, str]]:
    """For each ability: its name, whether it is there, and its version or the reason why not."""
    probes: dict[str, Callable[[], str]] = {name: partial(_package, name) for name in _PACKAGES}
    probes["llama-server"] = _llama_server
    probes |= {f"{mode} on {device}": partial(_mode, mode, device) for mode in _MODES}
    rows = []
    for name, probe in probes.items():
        try:
            rows.append((name, True, probe()))
        except (Unavailable, UsageError) as lack:
            rows.append((name, False, str(lack)))
    return rows


def _package(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        raise Unavailable(f"install {_PACKAGES[name]}") from None


def _llama_server() -> str:
    if not (program := shutil.which("llama-server")):
        raise Unavailable("install llama.cpp, and put llama-server on the PATH")
    return program


def _mode(mode: str, device: str) -> str:
    case = Case.build(model="tiny:llama", modes=[mode], device=device)
    preflight(RunSpec(case, case.modes[0]))
    return ""
