"""The two built-in ways to score proposed tokens, and the types that a custom scorer uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphparity_modes.inprocess.row import Feed
from graphparity_modes.inprocess.step import StepFunction, step_inputs


@dataclass(frozen=True)
class Proposal:
    """One row's context and proposed tokens. Its cache slot holds all of `context` but the last token."""

    context: tuple[int, ...]
    tokens: tuple[int, ...]  # proposed; there may be none
    slot: int

    @property
    def feed(self) -> Feed:
        """The tokens that are not in the cache yet."""
        return Feed([self.context[-1], *self.tokens], len(self.context) - 1, self.slot)


@dataclass(frozen=True)
class Scores:
    """Scores by row, then position: after the context, then after each proposal. The rest is padding."""

    probs: Sequence[Tensor] | Tensor  # each row [positions, vocabulary]
    logprobs: Sequence[Tensor] | Tensor
    token_ids: Sequence[Tensor] | Tensor  # each row [positions], the greedy choices

    @staticmethod
    def of(logits: Sequence[Tensor] | Tensor) -> "Scores":
        return Scores(
            [row.float().softmax(dim=-1) for row in logits],
            [row.float().log_softmax(dim=-1) for row in logits],
            [row.argmax(dim=-1) for row in logits],
        )


@dataclass(frozen=True)
class Target:
    """The model that scores, and its cache."""

    model: Any
    step: StepFunction
    span: int
    device: torch.device

    def run(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """One pass over the cache. For each feed, the logits after each of its tokens."""
        logits = self.step(*step_inputs(feeds, self.device), self.span, True)
        return [row[-len(feed.tokens) :] for row, feed in zip(logits, feeds, strict=True)]


Scorer = Callable[[Target, Sequence[Proposal]], Scores | Sequence[Tensor] | Tensor]


def multi_query(target: Target, proposals: Sequence[Proposal]) -> Scores:
    """Score all of a row's tokens as the queries of one pass, under a causal mask."""
    return Scores.of(target.run([proposal.feed for proposal in proposals]))


def batch_expansion(target: Target, proposals: Sequence[Proposal]) -> Scores:
    """Score each prefix as a one-query row. They share a slot, as each layer writes before it reads."""
    feeds = [proposal.feed for proposal in proposals]
    expanded = [Feed([token], f.start + at, f.slot) for f in feeds for at, token in enumerate(f.tokens)]
    return Scores.of(torch.cat(target.run(expanded)).split([len(feed.tokens) for feed in feeds]))


SCORERS: dict[str, Scorer] = {"multi-query": multi_query, "batch-expansion": batch_expansion}
