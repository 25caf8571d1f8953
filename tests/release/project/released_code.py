"""A user's patches, ops, scorer, parts and engine, written against release e2926fc. Never edit it."""

from dataclasses import dataclass

from graphparity.engine import Engine
from graphparity.errors import Unavailable, UsageError
from graphparity.mode import Mode, Part, Stage, Traits
from graphparity.runner import Facts, Runner, RunSpec
from graphparity.trace import Guide, Path, Step, Trace
from graphparity.workloads.workload import Batch, Request, Workload


def scale_norm(model):
    model.model.norm.register_forward_hook(lambda module, arguments, output: output * 1.1)


def softmax(x):
    return x.softmax(-1)


def shifted_softmax(x):
    return (x - x.amax(-1, keepdim=True)).softmax(-1)


def score(target, proposals):
    from graphparity_modes.speculation.scorers import Scores

    assert target.model.config and all(p.context and p.slot >= 0 and p.tokens is not None for p in proposals)
    rows = [row.float() for row in target.run([proposal.feed for proposal in proposals])]
    return Scores(
        [r.softmax(-1) for r in rows], [r.log_softmax(-1) for r in rows], [r.argmax(-1) for r in rows]
    )


@dataclass(frozen=True)
class Halves(Part):
    """Decode's logits as the sum of two halves."""

    name = "halves"
    stage = Stage.STEP
    example = "halves(share=0.5)"
    repeats = True

    share: float = 0.5
    doubtful: bool = False

    @property
    def traits(self):
        return Traits(buckets=(2,), draft_length=0, costly_shapes=False)

    def refuse(self, mode: Mode):
        if mode.at(Stage.LOOP):
            raise UsageError("halves takes no loop")

    def preflight(self, spec: RunSpec):
        if spec.case.dtype == "float16":
            raise Unavailable("halves has no float16")

    def apply(self, subject, site):
        site.counts(self)["device"] = str(site.device)
        if self.doubtful:
            site.doubt("halves has doubts")

        def step(tokens, *rest):
            logits = subject(tokens, *rest)
            if tokens.shape[1] > 1:
                site.excuse(self)
                return logits
            site.mark(self)
            site.count(self, "calls")
            return logits * 0.5 + logits * self.share

        return step


@dataclass(frozen=True)
class Counted(Part):
    """The plain loop, with its batches counted."""

    name = "counted"
    stage = Stage.LOOP

    def apply(self, subject, site):
        from graphparity_modes.loop import PlainLoop

        part = self

        class Loop(PlainLoop):
            def run_batch(self, executor, rows):
                site.count(part, "batches")
                super().run_batch(executor, rows)

        site.mark_always(self)
        return Loop(subject.guide, subject.top_k)


@dataclass(frozen=True)
class Counting(Engine):
    """An engine whose model counts upwards."""

    name = "counting"
    runner = "released_code:CountingRunner"

    fast: bool = False
    stride: int = 1


class CountingRunner(Runner):
    def __init__(self, spec: RunSpec):
        (self.part,) = spec.mode.parts

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        return None

    def describe(self):
        return Facts(vocabulary=256, context=64, engine="counting")

    def encode(self, prompts):
        return [list(prompt.encode()) for prompt in prompts]

    def decode(self, sequences):
        return [bytes(tokens).decode() for tokens in sequences]

    def run(self, workload: Workload, guide: Guide | None):
        assert all(isinstance(batch, Batch) for batch in workload.batches)
        requests = [self._steps(request) for request in workload.requests]
        return Trace.of(requests, features={"fast": self.part.fast})

    def _steps(self, request: Request):
        tokens = (request.prompt[-1] + self.part.stride * (step + 1) for step in range(request.steps))
        return [Step(t, -0.1, [t, 0], [-0.1, -3.0], path=Path(ran=(str(self.part),))) for t in tokens]
