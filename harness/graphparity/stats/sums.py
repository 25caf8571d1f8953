"""Running sums of one side's errors beside rounding's, so that a file of any size takes the same memory."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from graphparity.stats.constants import CERTAIN_TOKEN, GROUP_MULTIPLE, LIKELY_ERRORS
from graphparity.trace import Bools, Floats, Ints

_LARGEST_EXPONENT = 20.0

_SLOT_BITS = 20


@dataclass
class Gap:
    """Differences in log-probability, as RL teams summarise them."""

    count: int = 0
    sums: Floats = field(default_factory=lambda: np.zeros(3))

    def add(self, differences: Floats) -> None:
        ratios = np.exp(bounded := differences.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT))
        self.count += differences.size
        self.sums += [np.abs(differences).sum(), (ratios - bounded - 1).sum(), ratios.sum()]

    @property
    def figures(self) -> dict[str, float]:
        names = ("mean_absolute_difference", "k3_kl", "mean_probability_ratio")
        return dict(zip(names, (self.sums / max(self.count, 1)).tolist(), strict=True))


@dataclass
class Group:
    """Some of the tokens: how many, and the sizes of the side's errors and of rounding's."""

    count: int = 0
    distinct: int = 0  # a repeat averages no rounding out
    error: float = 0.0
    rounding: float = 0.0

    def add(self, errors: Floats, rounding: Floats, new: Bools) -> None:
        self.count += len(errors)
        self.distinct += int(new.sum())
        self.error += float(np.abs(errors).sum())
        self.rounding += float(rounding.sum())


@dataclass
class Along:
    """A weighted least-squares fit along one likely error. Rounding alone sets its scatter."""

    requests: int = 0
    weight: float = 0.0
    product: float = 0.0
    squares: float = 0.0
    by_token: float = 0.0
    by_request: float = 0.0

    def add(self, effect: Floats, errors: Floats, reruns: Floats) -> None:
        self.requests += bool(len(effect))
        self.weight += float(effect @ effect)
        self.product += float(effect @ errors)
        self.squares += float(errors @ errors)
        self.by_token += float(np.square(reruns * effect).sum(axis=1).mean())
        self.by_request += float(np.square(reruns @ effect).mean())


class Sums:
    def __init__(self) -> None:
        self.own, self.rounding, self.whole = Gap(), Gap(), Group()
        # By the power of two that a position, or a request's length, is under.
        self.by_position: dict[int, Group] = defaultdict(Group)
        self.by_length: dict[int, Group] = defaultdict(Group)
        self.fits: dict[str, Along] = defaultdict(Along)
        self.requests, self.worst_rounding = 0, 0.0
        self.worst_token = (0.0, 0, 0)  # its error, line and position
        self.worst_request = (0.0, 0, Group())  # how far it stands out, and its line
        self.not_numbers = (0, 0)  # how many, and the first one's line

    def add(
        self,
        line: int,
        positions: Ints,
        new: Bools,
        errors: Floats,
        reruns: Floats,
        truth: Floats,
        floor: Floats,
        effects: dict[str, Floats],
    ) -> None:
        """One request's. `reruns` [runs, tokens] are rounding's errors, and `floor` that of storing."""
        if not (real := np.isfinite(errors)).all():
            self.not_numbers = (self.not_numbers[0] + int((~real).sum()), self.not_numbers[1] or line)
        if not real.any():
            return
        positions, errors, reruns, truth = positions[real], errors[real], reruns[:, real], truth[real]
        new, rounding, request = new[real], np.abs(reruns).mean(axis=0) + floor[real], Group()
        self.requests += 1
        self.own.add(errors)
        self.rounding.add(reruns)
        request.add(errors, rounding, np.ones_like(new))  # no token repeats within one request
        for group in (self.whole, self.by_length[_power_above(positions[-1] + 1)]):
            group.add(errors, rounding, new)
        powers = np.array(list(map(_power_above, positions)))
        for power in set(powers.tolist()):
            within = powers == power
            self.by_position[power].add(errors[within], rounding[within], new[within])
        worst = int(np.abs(errors).argmax())
        self.worst_token = max(self.worst_token, (abs(float(errors[worst])), line, int(positions[worst])))
        self.worst_rounding = max(self.worst_rounding, float((np.abs(reruns) + floor[real]).max()))
        if (excess := request.error / self.usual(request)) > self.worst_request[0]:
            self.worst_request = (excess, line, request)
        # A token that is nearly certain has next to no error, from rounding or from anything else.
        scale = np.sqrt(1 - np.exp(np.minimum(truth, 0))) + CERTAIN_TOKEN
        for name in effects.keys() & LIKELY_ERRORS.keys():
            terms = (effects[name][real], errors, reruns)
            self.fits[name].add(*((each / scale)[..., new] for each in terms))

    def usual(self, group: Group) -> float:
        """The sum of rounding's errors over a group, with room for a few chaotic tokens in a small one."""
        mean = self.whole.rounding / self.whole.count
        return float(max(group.rounding, mean * group.count) * GROUP_MULTIPLE.over(max(group.distinct, 1)))


def _power_above(position: int) -> int:
    return max(32, 1 << int(position).bit_length())


class Repeats:
    """A table of fixed size, which remembers about the last million tokens."""

    def __init__(self) -> None:
        self._seen = np.full(1 << _SLOT_BITS, 1, np.uint64)

    def first_seen(self, tokens: Ints) -> Bools:
        """Which of these tokens no earlier rollout had after the same context."""
        by_position = np.random.PCG64(0).random_raw(len(tokens))
        prefixes = np.cumsum((tokens.astype(np.uint64) + np.uint64(1)) * by_position, dtype=np.uint64)
        slots = prefixes >> np.uint64(64 - _SLOT_BITS)
        new: Bools = self._seen[slots] != prefixes
        self._seen[slots] = prefixes
        return new
