"""A user's patches, decoder, kernel and engine, written against release 8c77480. Never edit it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from graphparity.engine import Engine
from graphparity.mode import Part, Stage
from graphparity.runner import Facts
from graphparity.trace import Path, Step, Trace


def scale_norm(model):
    model.model.norm.register_forward_hook(lambda module, arguments, output: output * 1.5)


def silu(x):
    return x * torch.sigmoid(x)


def fuse(model):
    for layer in model.model.layers:
        layer.mlp.act_fn.forward = silu


def square(x):
    return x**2


def product(x):
    return x * x


class Bigram(torch.nn.Module):
    """A decoder of one's own, whose cache holds each slot's tokens."""

    vocabulary, context = 256, 64

    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(256, 16), torch.nn.Linear(16, 256)

    def allocate(self, slots, length):
        self.register_buffer("seen", torch.zeros(slots, length + 1), persistent=False)

    def forward(self, tokens, positions, slots):
        self.seen[slots[:, None], positions] = tokens.to(self.seen.dtype)
        return self.head(self.embed(tokens))


@dataclass(frozen=True)
class Noting(Part):
    """The plain loop, with a remark."""

    name = "noting"
    stage = Stage.LOOP

    def apply(self, subject, site):
        from graphparity_modes.loop import Executor, Feed, Layout, PlainLoop, Row

        assert all((Executor, Feed, Layout, Row))
        site.mark_always(self)
        site.note("a remark")
        return PlainLoop(subject.guide, subject.top_k)


@dataclass(frozen=True)
class Steady(Engine):
    """An engine that measures its own noise."""

    name = "steady"
    runner = "second_code:SteadyRunner"

    fast: bool = False
    error: float = 0.0


class SteadyRunner(AbstractContextManager):
    def __init__(self, spec):
        (self.part,) = spec.mode.parts

    def __exit__(self, *exception):
        return None

    def describe(self):
        return Facts(256, 64, engine="steady", variants=("another batch",), precision="float32")

    def encode(self, prompts):
        return [list(prompt.encode()) for prompt in prompts]

    def decode(self, sequences):
        return [bytes(tokens).decode() for tokens in sequences]

    def run(self, workload, guide):
        top = [-0.1 - self.part.error, -3.0]
        step = Step(7, top[0], [7, 0], top, path=Path(ran=(str(self.part),)))
        return Trace.of(
            [[step] * each.steps for each in workload.requests], features={"fast": self.part.fast}
        )
