"""Arrays as text, for the columns of a golden or trace file that are too long to spell out."""

import base64
import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphparity.base.errors import UsageError

HALVES, SHORTS, FLAGS = "<f2", "<i2", "?"


def pack(values: ArrayLike, kind: str) -> str:
    return base64.b64encode(zlib.compress(np.asarray(values, kind).tobytes())).decode()


def unpack(text: str, kind: str, shape: tuple[int, ...], what: str) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(kind).itemsize
    try:
        raw = zlib.decompressobj().decompress(base64.b64decode(text), size + 1)
        values = np.frombuffer(raw, kind).reshape(shape)
    except (ValueError, OverflowError, zlib.error):
        raise UsageError(f"{what} do not unpack to {' x '.join(map(str, shape))} values") from None
    if not np.isfinite(values).all():
        raise UsageError(f"{what} hold NaN or infinity")
    return values
