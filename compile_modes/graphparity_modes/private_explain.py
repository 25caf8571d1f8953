"""The private torch APIs behind `explain`."""

import contextlib
from collections.abc import Callable
from typing import Any


def inductor_settings(mode: str | None, options: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """What torch.compile's `mode` and `options` set, for every compilation inside."""
    import torch._inductor.config

    wrapper = torch._TorchCompileInductorWrapper(mode, options, None)
    manager: contextlib.AbstractContextManager[Any] = torch._inductor.config.patch(wrapper.config)
    return manager


def bisect_compiler(is_right: Callable[[], bool]) -> tuple[str, str | None, str | None] | None:
    """The back end, the subsystem and the pass or lowering that torch's bisector blames."""
    from torch._inductor.compiler_bisector import CompilerBisector

    found = CompilerBisector.do_bisect(is_right)
    return None if found is None else (found.backend, found.subsystem, found.debug_info)
