"""The one function that runs a side: a reference, an oracle or a candidate, each in a fresh worker."""

from collections.abc import Callable, Collection
from dataclasses import replace

from graphparity.base.dotted import Named
from graphparity.base.inputs import ADAPTERS, CONVERSATIONS, IMAGES
from graphparity.base.words import News, Progress
from graphparity.base.workload import Workload
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun, UsageError
from graphparity.flow.answers import find_wrong_turns
from graphparity.judges.comparison import unfit_reference
from graphparity.judges.pairs import incomplete
from graphparity.judges.run import Side, Waiver
from graphparity.mode import Stage
from graphparity.runner import Facts, Runner, RunSpec
from graphparity.trace import Guide
from graphparity.workers.worker import worker_for
from graphparity.workloads.build import Encode

# Called once the runner has loaded. Returns what to run, and the tokens to feed. It may refuse the runner.
Plan = Callable[[Facts, Encode], tuple[Workload, Guide | None]]
RunnerFactory = Callable[[RunSpec], Runner]

_SHOWN_PROMPT_TOKENS = 128
# Plain enough that two implementations of one tokenizer agree on it.
_SENTENCE = "The ferry left the island at six each morning"


def run_side(spec: RunSpec, plan: Plan, progress: Progress, factory: RunnerFactory | None = None) -> Side:
    """Run a side in a worker; a crash or hang raises CouldNotRun. `factory` replaces the mode's runner."""
    case, is_reference = spec.case, spec.role == "reference" and not spec.variant
    with worker_for(case, spec.name, progress, spec.mode, is_later=True) as worker:  # than the preflight
        runner = worker.open(factory or Named(spec.mode.runner), spec)
        facts = replace(runner.describe(), spelling=_spelling(runner))
        workload, guide = plan(facts, runner.encode)
        if spec.role != "oracle":
            require_abilities(spec.mode.short_name, workload, facts.abilities)
        trace = runner.run(workload, guide)
        if guide is None and CONVERSATIONS in facts.abilities and not incomplete(workload, trace):
            workload = workload.answered(lambda number: trace.tokens[trace.span(number)].tolist())
        if spec.mode.at(Stage.MODEL):  # these parts apply as the run begins, and may change the precision
            now = runner.describe()
            facts = replace(facts, provenance=now.provenance, changed_weights=now.changed_weights)
        has_answers = is_reference and case.golden_answers and not unfit_reference(workload, trace)
        wrong_turns = find_wrong_turns(case, workload, trace, guide, runner) if has_answers else ()
        prompts = _prompt_texts(workload, runner) if is_reference else ()
        worker.close()
    progress(News("done", side=spec.name, done=True))
    return Side(
        spec.mode.short_name, facts, workload, trace, spec.mode, guide, prompts, _waiver(spec), wrong_turns
    )


def require_abilities(name: str, workload: Workload, abilities: Collection[str]) -> None:
    for need in sorted(workload.needs - set(abilities)):
        fix = {ADAPTERS: "leave the adapters out", IMAGES: "add --no-images"}.get(
            need, "take it out of --sampling"
        )
        raise CouldNotRun(f"{name} cannot be given {need} with this model; {fix}")


def following(reference: Side, admit: Callable[[Facts], None] = lambda facts: None) -> Plan:
    """The plan of a side that is fed the reference's tokens. `admit` raises if it cannot be compared."""

    def plan(facts: Facts, encode: Encode) -> tuple[Workload, Guide]:
        admit(facts)
        return reference.workload, reference.guide()

    return plan


def _waiver(spec: RunSpec) -> Waiver | None:
    if spec.role != "candidate" or not (engine := engine_of(spec.mode)) or engine.is_port:
        return None
    return Waiver(
        engine.waive_evidence, f"if you know that it did, add waive_evidence=True to {engine.name}(...)"
    )


def _spelling(runner: Runner) -> tuple[int, ...]:
    """One sentence's ids, without the special tokens that some engines add and others do not."""
    try:
        special, whole = runner.encode(["", _SENTENCE])
    except UsageError:  # it has no tokenizer, which matters only to prompts given as text
        return ()
    return tuple(token for token in whole if token not in special)


def _prompt_texts(workload: Workload, runner: Runner) -> tuple[str, ...]:
    ends = [request.prompt[-_SHOWN_PROMPT_TOKENS:] for request in workload.requests]
    try:
        texts = runner.decode(ends)
    except (UsageError, CouldNotRun):  # they are only for show
        return ()
    cut = (len(request.prompt) > _SHOWN_PROMPT_TOKENS for request in workload.requests)
    return tuple("…" * is_cut + text for is_cut, text in zip(cut, texts, strict=True))
