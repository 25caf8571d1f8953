"""Every use of a private torch API. tests/modes/test_private.py fails when one of them changes."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
from torch.utils import _python_dispatch, _pytree

flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten

_RAISED_RECOMPILE_LIMIT = 64


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Sees every ATen call, and leaves torch.compile working."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would skip every frame that it meets under this mode, now and for good."""
        return True


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    manager: contextlib.AbstractContextManager[Any] = _python_dispatch._disable_current_modes()
    return manager


def active_dispatch_modes() -> list[Any]:
    return list(_python_dispatch._get_current_dispatch_mode_stack())


def is_operator(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload)


def writes_arguments(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def keep_address(tensor: torch.Tensor) -> None:
    """Tell Inductor's CUDA graphs that this tensor never moves, so that they may write to it."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def backend_names() -> list[str]:
    return list(torch.compiler.list_backends(exclude_tags=()))  # type: ignore[arg-type,unused-ignore]


def configured_backend(
    backend: Any, mode: str | None, options: Any, dynamic: bool | None
) -> Callable[..., Any]:
    """The object that torch.compile itself would hand to Dynamo for these arguments."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    return torch._TorchCompileWrapper(backend, mode, options, dynamic)


def cpp_compiler_works() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, OSError):
        return False
    return True


def raise_recompile_limit() -> None:
    """A workload has more shapes than a program. A limit that the user set is kept."""
    config: Any = torch._dynamo.config
    if config._is_default("recompile_limit"):
        config.recompile_limit = _RAISED_RECOMPILE_LIMIT


def is_dynamo_signal(error: Exception) -> bool:
    """Dynamo asks itself to trace again by raising through the back end."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def _counters() -> Any:
    return torch._dynamo.utils.counters


def graph_breaks() -> int:
    return int(sum(_counters()["graph_break"].values()))


def skipped_cuda_graphs() -> int:
    return int(_counters()["inductor"]["cudagraph_skips"])


def hit_recompile_limit() -> bool:
    return any(
        "recompile" in reason.lower() and "limit" in reason.lower() for reason in _counters()["unimplemented"]
    )


@contextlib.contextmanager
def on_suppressed_error(notify: Callable[[str], None]) -> Iterator[None]:
    """Dynamo tells of a frame that it gave up on only through its log."""

    class Listener(logging.Filter):
        def filter(self, record: logging.LogRecord) -> bool:
            if "WON'T CONVERT" in (message := record.getMessage()):
                notify(message)
            return True

    logger, listener = logging.getLogger("torch._dynamo.convert_frame"), Listener()
    level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    logger.addFilter(listener)
    try:
        yield
    finally:
        logger.removeFilter(listener)
        logger.setLevel(level)
