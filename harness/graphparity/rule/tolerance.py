"""Every constant that decides a verdict. docs/figures.md has the measurements behind them."""

from dataclasses import dataclass, field
from typing import Any

from graphparity.base.case import Case
from graphparity.base.check import Noise
from graphparity.base.trace import Bools, Floats, Trace

# What engine teams allow today at prefill; decode gets twice as much.
DEFAULT_ATOL = 0.0689
# The tokens that their hand-written tests compare for each prompt.
HAND_WRITTEN_STEPS = 3

# A free run that leaves the reference early has tested too little to pass.
MIN_FREE_RUN_SHARE = 0.5

# Rounded log-probabilities may overstate the share of the probability that the top tokens hold by this much.
MASS_ROUNDING = 0.02

# Two correct programs may round the logits themselves differently, however quiet the reference was.
FLOOR_ULPS = 2.0
# Over many steps that rounding averages out: alone it has an rms of 0.29 units in the last place.
ROUNDING_ULPS = 0.29
RMS_FLOOR_ULPS = 0.5

# Noise pooled over fewer steps than this is itself uncertain, so the multiples grow as the root of the
# shortfall, up to the cap.
WELL_POOLED_STEPS = 64
MAX_SMALL_SAMPLE_FACTOR = 3.0

# Where rounding is coarse, the reference is run this many more times with other rounding.
RERUNS = 3
# A step's limit, as a multiple of its noise: the rms of those runs' distances from the oracle.
STEP_MULTIPLE = 8.0
# A noisy step's noise is itself less sure, so its multiple grows by this power of its noise over the median.
CHAOS_POWER = 0.5
# A request's errors, each over its step's noise, may have an rms of `rms_multiple` + this / sqrt(steps).
REQUEST_SCATTER = 3.0
# A fit is a finding this many times its scatter away from what rounding gives.
FIT_MULTIPLE = 6.0
# Scatter that is known from n samples counts as sqrt(1 + this / n) times as large.
FIT_SAMPLES = 12

# Another expert is a near tie if the oracle's scores differ by at most this many times their noise.
ROUTE_MULTIPLE = 8.0
# Near ties may not go the wrong way more often than they would with this many times the noise.
ROUTE_RMS_MULTIPLE = 2.0
# A stored baseline cannot follow other routes. With a smaller share of its steps left, it tested too little.
MIN_ROUTED_SHARE = 0.25

# Where routes cannot be read, a step that a near tie can move is allowed this many times that move.
JUMP_ALLOWANCE = 2.0

# Sampled decoding. The most that a right sampler's chance of a finding can be, in one check.
FALSE_ALARM_RISK = 1e-6
# At this share of a limit, which one right run in 30 reaches, a new run with more draws decides.
SUSPECT_MARGIN, MORE_DRAWS = 0.5, 4
SCORE_RANGE = 10.0  # tokens further behind the best, in nats, count as this far
# The least noise of a step: float32's own is a tenth of this, but a sampler also sums in float32.
LEAST_DRAW_NOISE = 1e-4
# Rounding may move a sum by this many times its scatter over the contexts, and this share of its most.
DRAW_SCATTER, DRAW_BIAS = 2.0, 0.1
# Where rounding is coarse, this share of the draws may fall past the cut, at steps that are chaotic.
CHAOTIC_DRAWS = 0.001
# A check that would miss a temperature this far off has tested too little.
BLIND_TEMPERATURE = 0.5

# Rollouts. One token may be this many times as far off as rounding's worst, or as its mean.
TOKEN_WORST_MULTIPLE, TOKEN_MEAN_MULTIPLE = 5.0, 60.0
GROUP_SCATTER = 12.0  # a group of n tokens may have 1 + this / sqrt(n) times its limit
LEAST_LOGPROB_ERROR = 1e-5  # a file may keep only four or five decimals


@dataclass(frozen=True)
class Precision:
    fraction_bits: int
    rms_multiple: float  # of the noise's rms, for the candidate's rms
    worst_multiple: float  # of the noise's worst step, for any step of the candidate
    ceiling: float  # above this rms, the reference is wrong rather than noisy
    near_tie: float  # scores closer than this share of the best may change order by rounding


PRECISIONS = {
    "float32": Precision(23, rms_multiple=10, worst_multiple=10, ceiling=0.001, near_tie=1e-4),
    "bfloat16": Precision(7, rms_multiple=2, worst_multiple=3, ceiling=0.5, near_tie=0.15),
    "float16": Precision(10, rms_multiple=2, worst_multiple=3, ceiling=0.5, near_tie=0.02),
}


@dataclass(frozen=True)
class Fixed:
    atol: float = DEFAULT_ATOL
    decode_atol: float = 2 * DEFAULT_ATOL
    exact: bool = False  # the top tokens are compared too, and not only the chosen ones


@dataclass(frozen=True, eq=False)
class RouteNoise:
    """How far rounding moves the scores behind the anchor's routes."""

    tied: Bools  # [tokens, layers] whether a right run may choose other experts there
    noise: Floats | None = None  # shaped like `Routes.lead`; a file does not keep it
    # [steps] where the oracle has followed a candidate's routes, and the reference's numbers do not hold.
    rerouted: Bools | None = None


@dataclass(frozen=True)
class Measured:
    """A measured tolerance: the candidate may differ from the anchor by a multiple of the noise."""

    anchor: Trace  # the oracle on the reference's tokens and probes; failing that, the reference
    noise: Noise
    strict_prefill: bool = False
    oracle_provenance: dict[str, Any] = field(default_factory=dict)
    routing: RouteNoise | None = None  # where the anchor has routes


Tolerance = Fixed | Measured


def fixed_tolerance(case: Case) -> Fixed | None:
    """The fixed tolerance that the case asks for, if it asks for one."""
    if case.exact:
        return Fixed(0.0, 0.0, exact=True)
    if case.atol is None and case.decode_atol is None:
        return None
    atol = DEFAULT_ATOL if case.atol is None else case.atol
    return Fixed(atol, 2 * atol if case.decode_atol is None else case.decode_atol)
