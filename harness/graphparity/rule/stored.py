"""The parts of a measured tolerance that golden files and trace files hold in the same form."""

import math
from dataclasses import replace

from graphparity.base.check import Noise
from graphparity.base.errors import UsageError
from graphparity.base.packing import HALVES, pack, unpack
from graphparity.base.routes import StoredRoutes
from graphparity.base.trace import Floats, Trace
from graphparity.base.workload import Workload
from graphparity.rule.likely_errors import made
from graphparity.rule.tolerance import Measured, RouteNoise


def store_step(anchor: Trace, row: int) -> tuple[float | None, str | None]:
    """A step's own noise and its packed effects, where it has them."""
    if anchor.noise is None or anchor.effects is None:
        return None, None
    return float(f"{anchor.noise[row]:.4g}"), pack(anchor.effects[row], HALVES)


def read_step(
    own: float | None, effects: str | None, noise: Noise | None, probes: int
) -> tuple[float | None, Floats | None]:
    if noise is None or not noise.fits:
        return None, None
    if own is None or effects is None or not 0 < own < math.inf:
        raise UsageError("a step lacks its own noise or its effects")
    return own, unpack(effects, HALVES, (len(made(noise.fits)), probes), "a step's effects").astype(float)


def store_routes(measured: Measured | None, side: Trace) -> StoredRoutes | None:
    """A side's routes; a reference's with their near ties, or else not at all."""
    if side.routes is None or (measured and not measured.routing):
        return None
    return StoredRoutes.of(side.routes, measured.routing.tied if measured and measured.routing else None)


def read_measured(anchor: Trace, noise: Noise, routes: StoredRoutes | None, workload: Workload) -> Measured:
    if routes is None:
        return Measured(anchor, noise)
    taken, tied = routes.read(workload, anchor.offsets)
    if tied is None:
        raise UsageError("its routes lack their near ties")
    return Measured(replace(anchor, routes=taken), noise, routing=RouteNoise(tied))
