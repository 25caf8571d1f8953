"""From logits to the rows of a trace, reduced on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphparity.trace import RULED_OUT, Ints, Path, Step
from graphparity_modes.machine.devices import has_float64


def sample(logits: Tensor) -> list[int]:
    """The runner's own greedy choice for each row of [N, vocabulary]."""
    return logits.argmax(dim=-1).tolist()


def read_steps(
    logits: Tensor, tokens: Sequence[int], top_k: int, probes: Ints | None, path: Path
) -> list[Step]:
    """Reduce logits [N, vocabulary] to a Step for each row, given its emitted token and probes [N, K]."""
    wide = logits.to(torch.float64 if has_float64(logits.device) else torch.float32)
    logprobs = wide.log_softmax(dim=-1)
    logprobs = logprobs.masked_fill(logprobs < RULED_OUT, -torch.inf)
    finite = logprobs.isfinite()
    top = logprobs.topk(min(top_k, logprobs.shape[-1]))
    emitted = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    means = (logprobs.where(finite, 0).sum(dim=-1) / finite.sum(dim=-1)).tolist()
    others = (~finite).sum(dim=-1).tolist()
    scales = wide.gather(1, top.indices[:, :1])[:, 0].abs().tolist()
    # Lists, since keeping small tensors fragments the heap, and each step's logits then take new memory.
    ids, values = top.indices.tolist(), top.values.tolist()
    probed = None if probes is None else logprobs.gather(1, torch.tensor(probes, device=wide.device)).tolist()
    return [
        Step(
            token=token,
            token_logprob=emitted[row],
            top_ids=ids[row],
            top_logprobs=values[row],
            probe_logprobs=None if probed is None else probed[row],
            vocab_mean=means[row],
            vocab_nonfinite=others[row],
            logit_scale=scales[row],
            path=path,
        )
        for row, token in enumerate(tokens)
    ]
