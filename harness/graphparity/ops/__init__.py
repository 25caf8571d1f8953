"""Op parity: one kernel against its reference. Names load on first use, since most of them need torch."""

from typing import Any

from graphparity.base.dotted import resolve
from graphparity.base.registry import OP_NAMES

__all__ = list(OP_NAMES)


def __getattr__(name: str) -> Any:
    if name not in OP_NAMES:
        raise AttributeError(f"module 'graphparity.ops' has no attribute {name!r}")
    return resolve(f"{OP_NAMES[name]}:{name}")
