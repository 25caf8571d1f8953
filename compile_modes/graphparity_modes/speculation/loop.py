"""The speculative loop: propose, verify in one pass, accept a prefix, roll the rest back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphparity.errors import UsageError
from graphparity.mode import Part
from graphparity.runner import RunSpec
from graphparity.trace import Path
from graphparity_modes.inprocess import readout
from graphparity_modes.inprocess.cache import is_recurrent
from graphparity_modes.inprocess.executor import Executor, Layout
from graphparity_modes.inprocess.host import ModelHost
from graphparity_modes.inprocess.loop import PlainLoop
from graphparity_modes.inprocess.row import Feed, Row
from graphparity_modes.inprocess.site import Site
from graphparity_modes.models.layers import text_config
from graphparity_modes.parallel.shard import sharding_plan


def require_roll_back(name: str, model: Any) -> None:
    if is_recurrent(text_config(model)):
        raise UsageError(
            f"{name} keeps recurrent state, which cannot roll back after a rejected token; "
            "speculate with a model that has attention layers only"
        )


def require_fit_draft(name: str, ranks: int, spec: RunSpec, target: Any | None, draft: Any) -> None:
    """Refuse a draft model that cannot serve this target. `target` is None if it is unknown until loaded."""
    require_roll_back(name, draft)
    if target is not None:
        ours, theirs = (text_config(model).vocab_size for model in (target, draft))
        if ours != theirs:
            raise UsageError(
                f"the draft {name} has {theirs} tokens and {spec.case.model} has {ours}; "
                "choose a draft with the same vocabulary"
            )
    if ranks > 1:
        try:
            sharding_plan(f"the draft {name}", draft, ranks)
        except UsageError as error:
            raise UsageError(f"{error}, or give the draft tp=1") from None


class Proposer(ABC):
    def begin(self, host: ModelHost, layout: Layout) -> None:  # noqa: B027 - optional
        """A hook that is called before the first batch."""

    def admit(self, rows: Sequence[Row], span: int) -> None:  # noqa: B027 - optional
        """A hook that is called once these rows are prefilled."""

    @abstractmethod
    def propose(self, rows: Sequence[Row], most: Sequence[int]) -> list[list[int]]:
        """For each row, propose the tokens after its newest one, up to the row's limit in `most`."""

    def distributions(self, row: Row, proposal: Sequence[int], vocabulary: int) -> Tensor:
        """What each token of the row's latest proposal was drawn from. By default it was certain."""
        return torch.nn.functional.one_hot(torch.tensor(proposal, dtype=torch.long), vocabulary).float()


class SpeculativeLoop(PlainLoop):
    forces = False  # the guide gives probes, and says which rounds were compared; it never gives a token

    def __init__(self, plain: PlainLoop, part: Part, proposer: Proposer, site: Site) -> None:
        super().__init__(plain.guide, plain.top_k)
        self.part, self.proposer, self.site = part, proposer, site
        self.decode_width = part.traits.draft_length + 1
        self.cached: dict[int, int] = {}  # by slot: how many positions the cache holds
        self.counts = site.counts(part)
        self.counts.update(accepted=0, rejected=0, rounds_accepting={"none": 0, "some": 0, "all": 0})

    def begin(self, host: ModelHost, layout: Layout) -> None:
        require_roll_back(host.spec.case.model, host.model)
        self.proposer.begin(host, layout)

    def admit(self, executor: Executor, rows: Sequence[Row]) -> None:
        self.cached |= {row.slot: len(row.tokens) for row in rows}
        self.proposer.admit(rows, executor.span)

    def decode(self, executor: Executor, rows: Sequence[Row]) -> None:
        # The last token of a request is never fed, so it is never proposed either.
        room = [min(self.decode_width - 1, row.request.steps - len(row.generated) - 1) for row in rows]
        proposals = self.proposer.propose(rows, room)
        scores, path = self.verify(executor, rows, proposals)
        for row, proposal, logits in zip(rows, proposals, scores, strict=True):
            chosen = self.sample(row, proposal, logits) if row.request.sampling else readout.sample(logits)
            accepted = self.accept(proposal, chosen)
            self.roll_back(row, len(proposal) - accepted)
            burst = [*proposal[:accepted], chosen[accepted]]
            kept = self.until_stop(row, burst)
            marked = replace(path, ran=tuple(sorted({*path.ran, str(self.part)})))
            for position, token in enumerate(kept):
                self.emit([row], logits[position : position + 1], [token], marked if proposal else path)
            if proposal and self._is_compared(row):
                self._count(len(proposal), accepted, stopped=len(kept) < len(burst))

    def verify(
        self, executor: Executor, rows: Sequence[Row], proposals: Sequence[Sequence[int]]
    ) -> tuple[list[Tensor], Path]:
        """For each row, the logits after its newest token and after each proposed one."""
        feeds = [
            Feed([row.generated[-1], *proposal], self.cached[row.slot], row.slot)
            for row, proposal in zip(rows, proposals, strict=True)
        ]
        logits, path = executor.decode(feeds)
        for feed in feeds:
            self.cached[feed.slot] += len(feed.tokens)
        return [scores[-len(feed.tokens) :] for scores, feed in zip(logits, feeds, strict=True)], path

    def sample(self, row: Row, proposal: Sequence[int], logits: Tensor) -> list[int]:
        """Rejection sampling: the proposals that are kept, and then one token of the model's own."""
        assert row.request.sampling
        contexts = [replace(row, generated=[*row.generated, *proposal[:at]]) for at in range(len(logits))]
        logits = self.sampler.steer(logits, contexts)
        wanted = self.sampler.probabilities(logits, [row.request.sampling] * len(logits))
        offered = self.proposer.distributions(row, proposal, logits.shape[1])
        for at, token in enumerate(proposal):
            if self.sampler.chance() * float(offered[at, token]) >= float(wanted[at, token]):
                lacking = (wanted[at] - offered[at]).clamp(min=0)
                return [*proposal[:at], self.resample(row, at, lacking if lacking.any() else wanted[at])]
        return [*proposal, *self.sampler.draw(wanted[-1:])]

    def resample(self, row: Row, at: int, lacking: Tensor) -> int:
        """The token in place of a rejected one, from what the proposer gave too little weight."""
        return self.sampler.draw(lacking[None])[0]

    def accept(self, proposal: Sequence[int], chosen: Sequence[int]) -> int:
        """How many proposed tokens are the ones that the model would have chosen."""
        return next((at for at, token in enumerate(proposal) if token != chosen[at]), len(proposal))

    def roll_back(self, row: Row, rejected: int) -> None:
        self.cached[row.slot] -= rejected

    def until_stop(self, row: Row, burst: list[int]) -> list[int]:
        """Cut a burst of accepted tokens where the request ends."""
        ends = (n for n in range(1, len(burst)) if row.request.ends_with([*row.generated, *burst[:n]]))
        return burst[: next(ends, len(burst))]

    def emit(self, rows: Sequence[Row], logits: Tensor, tokens: Sequence[int], path: Path) -> None:
        """Emit a step. Prefill and rounds with no proposal are excused from proving speculation."""
        if (label := str(self.part)) not in path.ran:
            path = replace(path, excused=tuple(sorted({*path.excused, label})))
        super().emit(rows, logits, tokens, path)

    def finish(self) -> None:
        fixes = {
            "accepted": "use more steps, prompts that repeat themselves, or a draft closer to the model",
            "rejected": "use more steps or prompts, or a draft that differs from the model",
        }
        for outcome, fix in fixes.items():
            if not self.counts[outcome]:
                self.site.doubt(f"{self.part} had no proposal {outcome}, so that half is untested; {fix}")

    def _is_compared(self, row: Row) -> bool:
        """Whether the row still matches the reference. After it diverges, nothing counts as evidence."""
        return not self.guide or row.generated == self.guide.tokens_of(row.number)[: len(row.generated)]

    def _count(self, proposed: int, accepted: int, stopped: bool) -> None:
        self.counts["accepted"] += accepted
        self.counts["rejected"] += 0 if stopped else proposed - accepted
        self.counts["rounds_accepting"][
            "all" if accepted == proposed else "some" if accepted else "none"
        ] += 1
        if stopped:
            self.site.count(self.part, "stops_inside_a_burst")
