"""Every number that can change a verdict, with its reason. docs/figures.md has the measurements behind them.

One that is marked as an allowance departs from the plain rule, for the reason that it gives.
"""

from dataclasses import dataclass

from graphparity.base.precisions import QUANTIZED
from graphparity.stats.limit import Multiple

# ---- Log-probabilities


@dataclass(frozen=True)
class Precision:
    fraction_bits: int
    rms_multiple: float  # of the noise's rms, for the candidate's rms
    worst_multiple: float  # of the noise's worst step, for any step of the candidate
    ceiling: float  # above this rms, the reference is wrong rather than noisy
    near_tie: float  # scores closer than this share of the best may change order by rounding
    module_unit: float  # the last place of a module's output near 1
    module_slack: float = 1.0  # multiplies the plain module's error


PRECISIONS = {
    # In float32 the order of a sum outweighs the last rounding, and each kernel has its own order.
    "float32": Precision(23, 10, 10, ceiling=0.001, near_tie=1e-4, module_unit=2.0**-19, module_slack=4),
    "bfloat16": Precision(7, 2, 3, ceiling=0.5, near_tie=0.15, module_unit=2.0**-7),
    "float16": Precision(10, 2, 3, ceiling=0.5, near_tie=0.02, module_unit=2.0**-10),
    **dict.fromkeys(QUANTIZED, Precision(10, 2, 3, ceiling=4.0, near_tie=0.3, module_unit=2.0**-7)),
}
DEFAULT_ATOL = 0.0689  # what engine teams allow today at prefill; decode gets twice as much
HAND_WRITTEN_STEPS = 3  # the tokens that their tests compare for each prompt
MIN_FREE_RUN_SHARE = 0.5  # a free run that leaves the reference sooner has tested too little
MIN_COMPILED_SHARE = 0.5  # of a step's ops; with fewer in graphs, the compiler has proved too little
# Two right programs may round the logits themselves differently, however quiet the reference was.
FLOOR_ULPS = 2.0
ROUNDING_ULPS, RMS_FLOOR_ULPS = 0.29, 0.5  # over many steps that averages out: its own rms, and its floor
USUAL_LOGIT = 16.0  # for an engine, which gives no logits; SmolLM2's largest is about this
# Noise from under 64 steps is itself uncertain, so limits grow as the root of the shortfall, up to the cap.
FEW_STEPS, MOST_FOR_FEW_STEPS = Multiple(0.0, 8.0), 3.0
RERUNS = 3  # of the reference with other rounding, where that is coarse
MOST_DECLARED_NOISE = 1.0  # at the median step; a few chaotic ones may be far above it
DECLARED_RERUNS = 5  # of the plain model at a precision that a candidate declares, which has no reference run
NUDGED_ONE_IN = 8  # such a run moves the last bit of one embedding value in so many
ENGINE_NUDGE = 1 + 2**-11  # the same for an engine's RoPE; a millionth was too little to move a short prompt
STEP_MULTIPLE = 8.0  # of a step's own noise, which is the rms of those runs' distances from the oracle
REQUEST_SCATTER = 3.0  # a request's errors, each over its step's noise: Multiple(rms_multiple, this)
# Allowance: a noisy step's noise is less sure, so its multiple grows by this power of it over the median.
CHAOS_POWER = 0.5
# Allowance: rounded log-probabilities may overstate the top tokens' share of the probability by this much.
MASS_ROUNDING = 0.02
SCORER_ROUNDINGS, FINEST_SCORER_ROUNDING = 4, 1e-5  # between a scorer's probabilities and their logarithms
# A patch's first step against its later ones. Quantized activations amplify rounding, so this is generous.
WARM_UP_ROUNDINGS, FINEST_WARM_UP_BIT = 32, 2.0**-10
SAME_NORM = 1e-6  # of weights drawn on another CPU: last bits move it far less, and another seed far more
# A known mismatch with no size of its own covers errors up to this, which is a factor of 50 in a probability.
MOST_KNOWN_ERROR = 4.0
KNOWN_GROWTH = 4.0  # since an earlier result, a known mismatch has become another if it grew so many times
# A converted tensor may be so many of its type's steps off, in rms. Any type may have come through bfloat16.
STORED_STEPS, FINEST_STORED_BITS = 2.5, 10
LEAST_INPUT_EFFECT = 1e-3  # in nats; an adapter or an image that moves less may have been ignored
HEADER_ROUNDING = 1e-6  # a GGUF's header holds float32

# ---- Fits along likely errors


@dataclass(frozen=True)
class LikelyError:
    size: float  # of the error that the oracle makes; a fit counts in these
    excused: float  # Allowance: a right kernel may round such a constant to bfloat16
    whole: str = ""  # what an error that is either there or not does; the others have a size
    compounds: bool = False  # its effect goes with the logarithm of the constant


TEMPERATURE = "logits' scale"
OLD_WEIGHTS, OLD_PREFIX = "the previous weights", "a prefix that was cached under the previous weights"
LIKELY_ERRORS = {
    "attention scale": LikelyError(0.01, excused=0.006),
    "RoPE base": LikelyError(0.05, excused=0.02, compounds=True),
    "activation slope": LikelyError(0.01, excused=0.006),
    "rounded rotary frequencies": LikelyError(
        1.0, 0.4, "the rotary frequencies were rounded to half precision"
    ),
    TEMPERATURE: LikelyError(0.01, excused=0.006),
    OLD_WEIGHTS: LikelyError(1.0, 0.1, "it ran on the previous weights"),
    OLD_PREFIX: LikelyError(1.0, 0.1, "each prompt's KV cache came from the previous weights"),
}
FIT_MULTIPLE = 6.0  # times its scatter away from what rounding gives, a fit is a finding
FIT_SAMPLES = 12  # Allowance: scatter that is known from n samples counts as √(1 + this/n) times as large
BLIND_FIT = 0.5  # a fit that would miss so large a relative error is left out
TELLING_FIT = 0.25  # the share of the error that a fit must explain, beside other findings

# ---- Experts and keys

ROUTE_MULTIPLE = 8.0  # another choice is a near tie if the oracle's scores differ by so many noises at most
ROUTE_RMS_MULTIPLE = 2.0  # near ties may go wrong as often as they would with so many times the noise
MIN_ROUTED_SHARE = 0.25  # of a stored baseline's steps, which cannot follow other routes
JUMP_ALLOWANCE = 2.0  # Allowance: where routes cannot be read, a step gets so many times a near tie's move
SAME_NUMBERING = 0.8  # Allowance: with fewer experts in common, the sides may merely number them differently

# ---- Modules, each on its own input

MODULE_RATIO, MODULE_COLUMN_RATIO = Multiple(2.2, 6.0), Multiple(6.0, 18.0)  # over tokens
MODULE_FLOOR_UNITS = 0.3  # the relative error of two roundings, even where the plain module is exact
# A constant that is rounded to the dtype may be half a unit off, and so scale all that it meets.
BIAS_UNITS, BIAS_NOISES = 0.7, 3.0
ANGLE_ERROR = 2.0**-24  # Allowance: a rotary angle is a float32 product, known to this times the position
# Allowance: a trained model often has one huge activation at the first token, so that token's limit is wider.
FIRST_TOKEN, HUGE_SHARE = 4.0, 0.5
# Allowance: two experts may swap within so many of a score's errors, or so many units of the scores' range.
TIE_WOBBLES, TIE_UNITS = 6.0, 1.0
# Allowance: a difference is undone if adding it to the plain model leaves that so much further off.
UNDONE = 1.1
# Allowance: it is idle if it shrinks so many times, to so many roundings, in an enclosing module.
IDLE_ROUNDINGS = 3.0
SAME_TABLE = 0.25  # rotary tables further apart have another layout, and each side keeps its own

# ---- Draws

FALSE_ALARM_RISK = 1e-6  # the most that a right sampler's chance of a finding can be, in one check
RUN_RISK = FALSE_ALARM_RISK / 2  # a check may take a second run
SEED_RISK, TEMPERATURE_RISK = 0.1, 0.25  # their shares of a run's; the other tests divide the rest
NINE_IN_TEN = 1.28  # standard deviations: a fault of the stated size is found so often
SUSPECT_MARGIN, MORE_DRAWS = 0.5, 4  # one right run in 30 gets so far, and then a longer run decides
SCORE_RANGE = 10.0  # tokens further behind the best, in nats, count as this far
LEAST_DRAW_NOISE = 1e-4  # float32's own is a tenth of this, but a sampler also sums in float32
OWN_LIST_NOISE = 0.01  # of an engine's own top K, which a second request may have given
BLIND_TEMPERATURE = 0.5  # a check that would miss a temperature this far off has tested too little
# Allowance: rounding may move a sum by so many times its scatter over contexts, and this share of its most.
DRAW_SCATTER, DRAW_BIAS = 2.0, 0.1
CHAOTIC_DRAWS = 0.001  # Allowance: where rounding is coarse, this share of the draws may fall past the cut
# The chance that rounding tips a seeded draw, in noises. It is largest along a cumulative sum.
SEED_TIPPING = 20.0
MOST_LOST_ANSWERS = 0.02  # Allowance: llama.cpp drops answers that are not UTF-8, and they are drawn again

# ---- Rollouts

TOKEN_WORST_MULTIPLE, TOKEN_MEAN_MULTIPLE = 5.0, 60.0  # of rounding's worst token, or of its mean
GROUP_MULTIPLE = Multiple(1.0, 12.0)  # over a group's distinct tokens
LEAST_LOGPROB_ERROR = 1e-5  # a file may keep only four or five decimals
STORED_BITS = 3  # Allowance: values kept in the model's dtype are off by its last place over 2 to this power
CERTAIN_TOKEN = 0.05  # the least weight of a token in a fit; a certain one has next to no error
FEWEST_ROLLOUT_TOKENS = 16
TELLING_STALE_FIT = 0.85  # stale weights fit by 1 with a scatter of a sixth of the limit, so they pass this
# A reading that nobody declared must leave at most this share of the error, and a further one this share.
FAR_BETTER, BETTER = 0.5, 0.9
ABOVE_ZERO = 0.01  # rounding can put a certain token's log-probability a little above zero

# ---- Ops. An element's unit is the error that rounding alone could cause there.

STRICT_RTOL, STRICT_ATOL = 1e-5, 1e-8
ACCUMULATOR_ROUNDOFF = 2.0**-24  # kernels accumulate in float32 at least, whatever they store
ACCUMULATOR_ROUNDINGS, LONGEST_SUM = 6.0, 2**16  # for any op; a long plain sum gets the root of its length
WORST_FLOOR, RMS_FLOOR = 4.0, 0.8  # in units. One correct rounding has an rms of up to 0.42.
# Of the reference's own error: for the worst element, and for the rms.
FULL_PRECISION_MULTIPLES, HALF_PRECISION_MULTIPLES = (10.0, 10.0), (3.0, 2.0)
FEW_ELEMENTS = Multiple(1.0, 1.0)
CLOSE_ENOUGH = 0.5  # of the limit that needs no oracle; any nearer, and the margin would alarm for nothing
# Further from the oracle, the reference has jumped. That element is compared with it, and widens no limit.
EXPLAINED_UNITS = 16.0
MAX_TIE_SHARE = 0.25  # Allowance: so many elements may be right where half precision misled the reference
UNMEASURED_ALLOWANCE = 3.0  # Allowance: with no oracle, both sides' errors add up and neither is known
LOW_REACH = 4.0  # Allowance: a reach comes from few samples, so a low one is drawn up to so many times higher
LONE_ELEMENT = 4.0  # Allowance: one of n elements gets 1 + this/n² units, as few neighbours show its terms
GIANT = 1000.0  # so many times a tensor's small values, such as a mask's -1e9, is not its usual size
# A half-precision accumulator is so many times as far off as its reference, and fails on sums that cancel.
# Partial sums that are each rounded once stay below it, and a running sum of 8 steps does not.
COARSE_MULTIPLE, SECOND_LOOK = 1.85, Multiple(1.0, -2.0)
ACCUMULATED_FLOOR = 1.0  # in roundings of the terms. Rounding each term a few times gives up to 0.6.
BEYOND_ROUNDING = 1000.0  # so far off, the made-up values are outside what the kernel accepts
# The oracle disturbs each operand by this, in so many directions, and drops the largest slope in case it
# crossed a jump. Of 7 normal draws, the other squares sum to the last figure.
REACH_NUDGE, REACH_DIRECTIONS, KEPT_SQUARES = 2.0**-30, 7, 3.7
NOISE_POOL = 1_048_573  # draws that it reuses; a prime, so that no two rows of a tensor get the same
# Exploring is bounded by counts, so that no verdict depends on a machine's speed.
DERIVED_INPUTS = 16
EDGE_CONSTANTS = range(8, 2**17 + 1)  # a smaller integer in code is seldom a tile or a threshold
# All inputs that grow a size may run so many more of the user's lines, or so many times the given input's.
DERIVED_LINES, DERIVED_GROWTH = 5000, 4
DERIVED_ELEMENTS = 2**24
NARROWEST_INNER_SIZE = 7  # a narrower inner dimension would broadcast, or leave a norm nothing to do
LEAN_SIZES = (2, 8)  # the other sizes shrink to the first of these that fits,
FAR_GROWTH = 8  # if one size grows so many times
SMALL_SCALE = 256  # an ordinary variance then comes near the usual epsilons
GROSS_GAP = 0.01  # of a result's largest value; at another magnitude, cancellation explains less than this
STEERING_SCALE = 64  # it takes ordinary values past the usual thresholds, such as softplus's 20
MOST_BOUNDS_TRIED, MOST_SETS_OF_LENGTHS = 3, 3  # for each tensor of integers
MOST_TENSORS_VARIED = 3  # that are made large, or sliced, one at a time
ROW_GAP = 16  # elements between the rows of a slice, which keeps their alignment
MOST_ROWS_ALONE = 8  # of an invariant op; up to twice as many are tried
FEWEST_FOR_AN_ORDER = 4  # fewer values are often sorted by chance
SYMMETRY_ROUNDING, TOTAL_ROUNDING = 0.01, 0.02  # an input in half precision keeps its pattern only so well
GROSS_SHARE = 1 / 4  # of a derived finding's error; a cell that is so far off is wrong too
VALUE_SHAKE = 0.4  # a derived finding must return so many times, with each float shrunk by up to this share
CONFIRMATIONS = 2
# On so many elements the oracle takes long, so it is asked only about a gap of so many times the usual one.
LARGE_RESULT, USUAL_GAP = 2**15, 3.0
STASHED_GRADIENT = 0.05  # it only tells a gradient from other damage to an input
ATOM = 0.02  # a float that is drawn this often is a value of its own, and not a point of a density
# Watched probabilities may move by this share in all, or by the rounding of logits that are this large.
LEAST_MOVED_SHARE, MOVED_ROUNDINGS = 2e-4, 32
STORED_ROUNDINGS = 4  # a drawn float counts as a value of the reference's within so many
