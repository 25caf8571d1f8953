"""Whether two sides can be compared at all: by which tolerance, and over which token ids."""

from graphparity import registry
from graphparity.case import Case
from graphparity.engine import engine_of
from graphparity.errors import UsageError
from graphparity.mode import Mode
from graphparity.rule.tolerance import fixed_tolerance
from graphparity.runner import UNKNOWN_VOCABULARY, Facts
from graphparity.workers.worker import Worker

Spelling = tuple[int, ...]

# Plain enough that two implementations of one tokenizer agree on it.
_SENTENCE = "The ferry left the island at six each morning"


def spelling_of(runner: Worker) -> Spelling:
    """One sentence's ids, without the special tokens that some engines add and others do not."""
    try:
        special, whole = runner.ask("encode", ["", _SENTENCE])
    except UsageError:  # it has no tokenizer, which matters only to prompts given as text
        return ()
    return tuple(token for token in whole if token not in special)


def vocabulary_clash(ours: Facts, theirs: Facts, spellings: tuple[Spelling, Spelling]) -> str | None:
    sizes = {ours.vocabulary, theirs.vocabulary} - {UNKNOWN_VOCABULARY}
    if len(sizes) > 1:
        return f"one has {ours.vocabulary} token ids and the other {theirs.vocabulary}"
    if all(spellings) and spellings[0] != spellings[1]:
        return "they spell the same sentence with different token ids"
    return None


def require_one_vocabulary(ours: Facts, theirs: Facts, spellings: tuple[Spelling, Spelling]) -> None:
    if clash := vocabulary_clash(ours, theirs, spellings):
        raise UsageError(f"the two sides need the same vocabulary, but {clash}; give both the same model")


def family_of(mode: Mode) -> str | None:
    engine = engine_of(mode)
    return engine.family if engine else registry.IN_PROCESS_ENGINE


def require_tolerance(case: Case, reference: str | None, candidate: str | None) -> None:
    """One engine's noise says nothing of how another rounds."""
    if registry.IN_PROCESS_ENGINE in (reference, candidate):  # which no engine of unknown family is
        unnamed = next((f"{m.engine}(...)" for m in (case.reference, *case.modes) if not family_of(m)), None)
        reference, candidate = reference or unnamed, candidate or unnamed
    if reference and candidate and reference != candidate and not fixed_tolerance(case):
        raise UsageError(
            f"{reference} and {candidate} are different engines, so the tolerance is yours to choose; "
            f"give --atol, or a --reference that is {candidate} too"
        )
