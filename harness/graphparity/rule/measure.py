"""From the reference's trace and the oracle's to a measured tolerance."""

from dataclasses import fields, replace

import numpy as np

from graphparity.base.trace import OracleTrace, Trace
from graphparity.base.workload import Workload
from graphparity.rule.fit import with_fits
from graphparity.rule.noise import implausible, measure_noise
from graphparity.rule.routes import measure_routing
from graphparity.rule.step_noise import with_step_noise
from graphparity.rule.tolerance import Measured


def measure(workload: Workload, reference: Trace, oracle: Trace, precision: str, source: str) -> Measured:
    reruns, altered = (oracle.reruns, oracle.altered) if isinstance(oracle, OracleTrace) else ((), {})
    plain = Trace(**{field.name: getattr(oracle, field.name) for field in fields(Trace)})
    anchor = replace(plain, jump=None) if plain.routes else plain
    measured = Measured(anchor, measure_noise(anchor, [reference], reference.top_ids, precision, source))
    if anchor.routes:
        followed = [rerun.routes for rerun in reruns if rerun.routes]
        measured = replace(measured, routing=measure_routing(anchor.routes, followed))
    if reruns and anchor.jump is not None and anchor.jump.any():  # the reruns jumped, each in its own way
        return replace(measured, noise=replace(measured.noise, runs=1 + len(reruns)))
    if reruns and not implausible(measured.noise):
        # The positions of a scored prompt share their rounding, as a request's steps do.
        firsts = [
            n for numbers, batch in workload.numbered() for n in (numbers[:1] if batch.scored else numbers)
        ]
        measured = with_step_noise(measured, reference, reruns)
        measured = with_fits(measured, (reference, *reruns), altered, anchor.offsets[np.array(firsts)])
    return replace(measured, anchor=replace(measured.anchor, jump=plain.jump))
