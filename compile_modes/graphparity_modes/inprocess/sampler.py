"""Draws tokens as engines do: the best of each probability over its own exponential noise."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphparity.base.sampling import Sampling

_USUAL_NUCLEUS = 2048  # sorting a whole vocabulary takes as long as a small model's step


class Sampler:
    def __init__(self, seed: int) -> None:
        """It has its own generator, on the host, so that all ranks draw alike."""
        self.generator = torch.Generator().manual_seed(seed)

    def probabilities(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        """From [N, vocabulary], with each row's own settings."""
        probabilities = torch.empty(logits.shape)
        for sampling in dict.fromkeys(settings):
            rows = [row for row, each in enumerate(settings) if each == sampling]
            tempered = (logits[rows].float().cpu() / sampling.temperature).softmax(-1)
            kept = tempered * (tempered >= self.least_kept(tempered, sampling))
            probabilities[rows] = kept / kept.sum(-1, keepdim=True)
        return probabilities

    def least_kept(self, probabilities: Tensor, sampling: Sampling) -> Tensor:
        """The smallest probability [N, 1] that top-k, then top-p, then min-p leave."""
        least, size = probabilities.amax(-1, keepdim=True) * sampling.min_p, probabilities.shape[1]
        if not sampling.top_k and sampling.top_p == 1:
            return least
        best = probabilities.topk(min(sampling.top_k or _USUAL_NUCLEUS, size)).values
        if sampling.top_p == 1:
            return least.maximum(best[:, -1:])
        wanted = sampling.top_p * (best if sampling.top_k else probabilities).double().sum(-1, keepdim=True)
        if not sampling.top_k and (best.sum(-1, keepdim=True) < wanted + 1e-3).any():
            best = probabilities.sort(descending=True).values
        last = (best.double().cumsum(-1) < wanted).sum(-1, keepdim=True)
        return least.maximum(best.gather(1, last.clamp(max=best.shape[1] - 1)))

    def noise(self, shape: torch.Size) -> Tensor:
        return torch.empty(shape).uniform_(2**-30, 1, generator=self.generator).log_().neg_()

    def draw(self, probabilities: Tensor) -> list[int]:
        """The rows need not sum to one."""
        return (probabilities / self.noise(probabilities.shape)).argmax(-1).tolist()

    def chance(self) -> float:
        return float(torch.rand((), dtype=torch.float64, generator=self.generator))
