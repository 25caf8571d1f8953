"""Faults in a sampler, and in the verifier and the bookkeeping of speculative decoding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphparity.base.sampling import Sampling
from graphparity.mode import Stage
from graphparity_modes.faults.library import Injection, around, fault
from graphparity_modes.inprocess.cache import SlotCache
from graphparity_modes.inprocess.host import context_of
from graphparity_modes.inprocess.loop import PlainLoop, Sampler
from graphparity_modes.inprocess.row import Row
from graphparity_modes.inprocess.step import StepFunction
from graphparity_modes.speculation.loop import SpeculativeLoop
from graphparity_modes.speculation.proposers import DraftProposer

_SAMPLER, _VERIFIER = "sampler", "speculative verifier"

_FAMILY = "speculative bookkeeping"


@fault(_SAMPLER, sampled=True, sizes=(0.02, 0.05), size_format="{:.0%}")
def wrong_temperature(injection: Injection) -> None:
    """The temperature is a little too low, so no token falls outside the cut."""

    def probabilities(original: Any, sampler: Sampler, logits: Tensor, settings: Sequence[Sampling]) -> Any:
        injection.fire()
        cooler = {
            each: replace(each, temperature=each.temperature * (1 - injection.size)) for each in set(settings)
        }
        return original(sampler, logits, [cooler[each] for each in settings])

    around(Sampler, "probabilities", probabilities)


@fault(_SAMPLER, sampled=True)
def nucleus_cut_early(injection: Injection) -> None:
    """Top-p drops the token that crosses its threshold."""

    def least_kept(original: Any, sampler: Sampler, probabilities: Tensor, sampling: Sampling) -> Any:
        least = original(sampler, probabilities, sampling)
        if sampling.top_k or not injection.fire(sampling.top_p < 1):
            return least
        return least.nextafter(torch.ones(())).minimum(probabilities.amax(-1, keepdim=True))

    around(Sampler, "least_kept", least_kept)


@fault(_SAMPLER, sampled=True)
def seed_frozen(injection: Injection) -> None:
    """Every step draws the same random numbers, as a graph does that captured its seed."""

    def noise(original: Any, sampler: Sampler, shape: torch.Size) -> Any:
        injection.fire(sampler.generator.manual_seed(1))
        return original(sampler, shape)

    around(Sampler, "noise", noise)


@fault(_SAMPLER, sampled=True)
def seed_reset_each_batch(injection: Injection) -> None:
    """Each batch starts from the same seed, so asking again gives the same answers."""

    def run_batch(original: Any, loop: PlainLoop, executor: Any, rows: Sequence[Row]) -> None:
        injection.fire(rows[0].request.sampling and loop.sampler.generator.manual_seed(1))
        original(loop, executor, rows)

    around(PlainLoop, "run_batch", run_batch)


@fault(_SAMPLER, sampled=True)
def rows_share_noise(injection: Injection) -> None:
    """One row's random numbers are broadcast over the batch."""

    def noise(original: Any, sampler: Sampler, shape: torch.Size) -> Any:
        injection.fire(shape[0] > 1)
        return original(sampler, shape[1:]).expand(shape)

    around(Sampler, "noise", noise)


@fault(_VERIFIER, sampled=True, needs=Stage.LOOP)
def verifier_ignores_temperature(injection: Injection) -> None:
    """Proposals are verified greedily."""

    def sample(
        original: Any, loop: SpeculativeLoop, row: Row, proposal: Sequence[int], logits: Tensor
    ) -> Any:
        return (
            logits.argmax(-1).tolist() if injection.fire(proposal) else original(loop, row, proposal, logits)
        )

    around(SpeculativeLoop, "sample", sample)


@fault(_VERIFIER, sampled=True, needs=Stage.LOOP)
def verifier_shares_noise(injection: Injection) -> None:
    """A rejected token's replacement is drawn with the random numbers that the draft used for it."""
    used: dict[int, list[Tensor]] = {}  # by slot

    def propose(original: Any, *arguments: Any) -> Any:
        used.clear()
        return original(*arguments)

    def choose(original: Any, proposer: DraftProposer, rows: Sequence[Row], logits: Tensor) -> Any:
        before = proposer.sampler.generator.get_state()
        for row, noise in zip(rows, proposer.sampler.noise(logits.shape), strict=True):
            used.setdefault(row.slot, []).append(noise)
        proposer.sampler.generator.set_state(before)
        return original(proposer, rows, logits)

    def resample(original: Any, loop: SpeculativeLoop, row: Row, at: int, lacking: Tensor) -> Any:
        if injection.fire(row.slot in used):
            return int((lacking / used[row.slot][at]).argmax())
        return original(loop, row, at, lacking)

    around(DraftProposer, "propose", propose)
    around(DraftProposer, "choose", choose)
    around(SpeculativeLoop, "resample", resample)


@fault(_FAMILY, needs=Stage.LOOP)
def rejected_token_kept(injection: Injection) -> None:
    """A request's first roll-back stops one short, and leaves a rejected token in the cache."""
    struck: set[int] = set()

    def roll_back(original: Any, loop: SpeculativeLoop, row: Row, rejected: int) -> None:
        has_room = row.request.positions < context
        if injection.fire(rejected and has_room and row.number not in struck):
            struck.add(row.number)
            rejected -= 1
        original(loop, row, rejected)

    context = context_of(injection.model)
    around(SpeculativeLoop, "roll_back", roll_back)


@fault(_FAMILY, needs=Stage.LOOP)
def acceptance_off_by_one(injection: Injection) -> None:
    """After a right proposal, the first wrong one is accepted too."""

    def accept(original: Any, loop: SpeculativeLoop, proposal: Sequence[int], chosen: Sequence[int]) -> int:
        accepted: int = original(loop, proposal, chosen)
        return accepted + injection.fire(0 < accepted < len(proposal))

    around(SpeculativeLoop, "accept", accept)


@fault(_FAMILY, needs=Stage.LOOP)
def proposals_see_ahead(injection: Injection) -> None:
    """The mask among the proposed tokens is not causal."""
    now = {"verifying": False, "has_mask": False}

    def wrap(step: StepFunction, cache: SlotCache) -> StepFunction:
        def run(tokens: Tensor, positions: Tensor, slots: Tensor, span: int, every_position: bool) -> Tensor:
            now["verifying"] = every_position
            return step(tokens, positions, slots, span, every_position)

        return run

    def unmask(value: Any) -> Any:
        if not (now["verifying"] and isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] == 1):
            return value
        now["has_mask"], width = True, value.shape[2]
        return torch.cat([value[..., :-width], value[..., -1:, -width:].expand(-1, -1, width, -1)], dim=-1)

    def before(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return tuple(unmask(value) for value in args), {name: unmask(value) for name, value in kwargs.items()}

    injection.with_step(wrap)
    for layer in injection.layers:
        layer.register_forward_pre_hook(before, with_kwargs=True)
    injection.fire_on(lambda feeds: now["has_mask"] and any(len(feed.tokens) > 1 for feed in feeds), "decode")


@fault("stop inside an accepted burst", needs=Stage.LOOP)
def burst_passes_stop(injection: Injection) -> None:
    """Only the last token of an accepted burst is looked at for a stop."""

    def until_stop(original: Any, loop: SpeculativeLoop, row: Row, burst: list[int]) -> list[int]:
        injection.fire(original(loop, row, burst) != burst)
        return burst

    around(SpeculativeLoop, "until_stop", until_stop)
