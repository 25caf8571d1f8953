"""Users' scorers: a right one, and wrong ones."""

from dataclasses import replace

import torch

from graphparity_modes.inprocess.row import Feed
from graphparity_modes.speculation.scorers import Scores, multi_query


def without_a_cache(target, proposals):
    """Plain logits, padded on the right."""
    rows = [
        target.model(torch.tensor([p.context + p.tokens]), use_cache=False).logits[0, len(p.context) - 1 :]
        for p in proposals
    ]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def wraps_at_a_block(target, proposals):
    feeds = [proposal.feed for proposal in proposals]
    expanded = [Feed([t], (f.start + at) % 32, f.slot) for f in feeds for at, t in enumerate(f.tokens)]
    return torch.cat(target.run(expanded)).split([len(feed.tokens) for feed in feeds])


def unnormalised(target, proposals):
    scores = multi_query(target, proposals)
    logprobs = [row + 0.01 for row in scores.logprobs]
    return Scores([row.exp() for row in logprobs], logprobs, scores.token_ids)


def tempered_probabilities(target, proposals):
    scores = multi_query(target, proposals)
    return replace(scores, probs=[(row / 1.01).softmax(-1) for row in scores.logprobs])


def no_token_for_an_empty_proposal(target, proposals):
    scores = multi_query(target, proposals)
    return replace(scores, token_ids=[ids * (len(ids) > 1) for ids in scores.token_ids])


def drops_the_bonus(target, proposals):
    return [row[:-1] for row in target.run([proposal.feed for proposal in proposals])]
