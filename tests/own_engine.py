"""An engine of a third party's. It runs the example decoder by its own means, a whole request at a time."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from graphparity.engine import Engine
from graphparity.runner import Facts
from graphparity.trace import Path, Step, Trace


@dataclass(frozen=True)
class Whole(Engine):
    name = "whole"
    runner = "own_engine:WholeRunner"
    preloads = True

    fast: bool = False
    gain: float = 1.0

    def own_reference(self):
        from graphparity.mode import Mode

        return Mode((Whole(),))


class WholeRunner(AbstractContextManager):
    def __init__(self, spec):
        import torch

        import own_decoders

        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        (self.part,), self.decoder = spec.mode.parts, own_decoders.example().eval()

    def __exit__(self, *exception):
        return None

    def describe(self):
        return Facts(self.decoder.vocabulary, self.decoder.context, engine="whole")

    def encode(self, prompts):
        return [[byte % self.decoder.vocabulary for byte in prompt.encode()] for prompt in prompts]

    def decode(self, sequences):
        return [bytes(tokens).decode() for tokens in sequences]

    def run(self, workload, guide):
        requests = [self._steps(list(request.prompt), request.steps) for request in workload.requests]
        return Trace.of(requests, features={"fast": self.part.fast})

    def _steps(self, tokens, count):
        import torch

        steps = []
        for _ in range(count):
            self.decoder.allocate(1, len(tokens))
            logits = self.decoder(torch.tensor([tokens]), torch.arange(len(tokens))[None], torch.tensor([0]))
            values, ids = (logits[0, -1].double() * self.part.gain).log_softmax(-1).topk(20)
            steps.append(
                Step(
                    int(ids[0]), float(values[0]), ids.tolist(), values.tolist(), path=Path((str(self.part),))
                )
            )
            tokens.append(int(ids[0]))
        return steps
