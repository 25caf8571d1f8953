"""Expands one `[[case]]` table into entries: models x modes x dtypes, less what it excludes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any, Literal

from graphparity.base import registry
from graphparity.base.sizes import MAX_TABLE_CHECKS
from graphparity.case import Case
from graphparity.config.document import ConfigValue
from graphparity.engine import require_valid_variables
from graphparity.environment import Variables
from graphparity.errors import UsageError
from graphparity.golden.target import slug
from graphparity.judges.modules import MODULE_KIND
from graphparity.mode import Mode, parse_mode
from graphparity.results.check import Check, Verdict
from graphparity.stats.constants import MOST_KNOWN_ERROR
from graphparity.workloads.prompts.file import read_prompts

# These say more than "the numbers differ", so a known mismatch covers them only if it names them.
_GRAVE_KINDS = frozenset(
    {
        "non-finite",
        "length",
        "emitted-token",
        "golden-answer",
        "out-of-bounds write",
        "out-of-bounds read",
        "exception",
    }
)

AXES = ("model", "mode", "dtype")
_OPTIONS = tuple(field.name for field in fields(Case) if field.name not in (*AXES, "modes"))
SHARED_KEYS = (*AXES, *(f"{axis}s" for axis in AXES), *_OPTIONS, "golden")
_NEEDS = {"golden_answers": ("prompts",), "prompt_field": ("prompt_file",)}
_CASE_KEYS = ("name", *SHARED_KEYS, "exclude", "known_failure")

ConfigTable = dict[str, ConfigValue]
MatrixCell = tuple[str, ...]  # one spelling for each axis


@dataclass(frozen=True)
class KnownFailure:
    reason: str
    verdict: Literal["mismatch", "unverified"] = "mismatch"
    kinds: tuple[str, ...] = ()  # the kinds of finding that it may have
    match: str = ""  # text that a finding, a reason or the worker's output holds
    max_error: float | None = None  # that a finding may have

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise UsageError("a known failure needs a reason; say why it fails, or link to its bug")
        if self.max_error is not None and not self.max_error > 0:
            raise UsageError(f"max_error must be a number above 0, not {self.max_error}")
        if self.verdict == "unverified" and not self.match.strip():
            raise UsageError("any crash would fit this known failure; add match, with some of its message")

    def deviation(self, checks: Sequence[Check]) -> str | None:
        """How a failed check and its twin differ from this known failure; None if they match it."""
        if (verdict := Verdict.worst(check.verdict for check in checks)) != self.verdict:
            return f"it is listed as {self.verdict}, and is {verdict}"
        findings = [finding for check in checks for finding in check.findings]
        kinds = {finding.kind for finding in findings}
        kinds = kinds - {MODULE_KIND} or kinds  # beside other findings, it only names their place
        if others := kinds - set(self.kinds) if self.kinds else kinds & _GRAVE_KINDS:
            return f"it has findings of a kind that is not listed: {', '.join(sorted(others))}"
        is_model = any(check.tally.steps for check in checks)  # an op's errors have no common unit
        most = self.max_error or (MOST_KNOWN_ERROR if is_model else math.inf)
        if (error := max(check.largest_error for check in checks)) > most:
            fix = f"if that is known, give it max_error = {float(f'{2 * error:.2g}')}"
            return f"its error is {error:.3g}, which is over {most:g}; {fix}"
        texts = [text for finding in findings for text in (finding.place, finding.message)]
        texts += [text for check in checks for text in (*check.reasons, check.output)]
        return None if any(self.match in text for text in texts) else f"it does not say {self.match!r}"


@dataclass(frozen=True)
class Entry:
    """One model in one dtype, with its modes. It has one golden file."""

    name: str
    group: str  # the name of its table
    case: Case
    golden: bool
    known: dict[str, KnownFailure]  # by mode

    def on_device(self, device: str) -> "Entry":
        return replace(self, case=replace(self.case, device=device))


def expand(setting: ConfigValue, defaults: ConfigTable) -> list[Entry]:
    own = setting.table(_CASE_KEYS)
    table = _with_defaults(own, defaults)
    if "model" not in table and "models" not in table:
        raise setting.error('this case names no model; add one, such as model = "tiny:llama"')
    fallbacks = {"model": "", "mode": registry.DEFAULT_MODE, "dtype": Case.dtype}
    models, modes, dtypes = (_axis(axis, table) or {fallbacks[axis]: [fallbacks[axis]]} for axis in AXES)
    if (count := len(models) * len(modes) * len(dtypes)) > MAX_TABLE_CHECKS:
        raise setting.error(
            f"this case makes {count:,} checks, over the limit of {MAX_TABLE_CHECKS:,}; split it"
        )
    options = _options(table, defaults)
    cells: list[MatrixCell] = list(product(models, modes, dtypes))
    excluded = {cell for rule in _rules(own, "exclude") for cell in _select(rule, rule.table(AXES), cells)}
    cells = [cell for cell in cells if cell not in excluded]
    known = _known_failures(_rules(own, "known_failure"), cells)
    group = own["name"].read(str).strip() if "name" in own else ""
    golden = table["golden"].read(bool) if "golden" in table else "sampling" not in options
    entries, wanted = [], set(cells)
    for model, dtype in product(models, dtypes):
        if kept := [mode for mode in modes if (model, mode, dtype) in wanted]:
            specs = [spec for mode in kept for spec in modes[mode]]
            with setting.blamed():
                case = Case.build(model=model, modes=specs, dtype=dtype, **options)
            # By the key, not by the count, so that a longer list renames no golden file.
            words = [group, slug(model) * ("models" in table or not group), dtype * ("dtypes" in table)]
            name = "-".join(filter(None, words))
            failures = {mode: known[model, mode, dtype] for mode in kept if (model, mode, dtype) in known}
            entries.append(Entry(name, group or name, case, golden, failures))
    return entries


def _with_defaults(own: ConfigTable, defaults: ConfigTable) -> ConfigTable:
    """Merge in the defaults. A case's `model` replaces their `models`; `prompts`, their file and field."""

    def subject(key: str) -> str:
        return key.removesuffix("s").removesuffix("_file")

    settled = set(map(subject, own)) | ({"prompt_field"} if "prompts" in own else set())
    return {key: value for key, value in defaults.items() if subject(key) not in settled} | own


def _axis(axis: str, table: ConfigTable) -> dict[str, list[str]]:
    """An axis's values as written, keyed by canonical spelling, which leaves out a mode's secrets."""
    one, many = table.get(axis), table.get(f"{axis}s")
    if one and many:
        raise many.error(f"both {axis} and {axis}s are given; keep one")
    if one and isinstance(one.value, list):
        raise one.error(f"{axis} takes one value; for a list, write {axis}s")
    if many and not many.read(tuple[str, ...]):
        raise many.error(f"{axis}s is empty, so nothing would be checked; name at least one")
    settings = many.tables() if many else [one] if one else []
    written = defaultdict(list)
    for setting in settings:
        written[_spelling(axis, setting)].append(setting.read(str))
    return written


def _spelling(axis: str, setting: ConfigValue) -> str:
    """The canonical spelling of an axis value, so that `bf16` selects `bfloat16`."""
    text = setting.read(str)
    with setting.blamed():
        return str(parse_mode(text) if axis == "mode" else getattr(_trial(**{axis: text}), axis))


def _trial(**option: Any) -> Case:
    """Build a case with only this option, so that an error can name the option's line."""
    return Case.build(**{"model": "any", "modes": [registry.DEFAULT_MODE], **option})


def _options(table: ConfigTable, defaults: ConfigTable) -> dict[str, Any]:
    options = {key: table[key].value for key in _OPTIONS if key in table}
    options["env"] = {**environment(defaults.get("env")), **environment(table.get("env"))}
    if source := table.get("prompt_file"):
        if "prompts" in table:
            raise source.error("both prompts and prompt_file are given; keep one")
        path = source.path.parent / source.read(str)
        field = table["prompt_field"].read(str) if "prompt_field" in table else None
        with source.blamed():
            options["prompts"] = read_prompts(path, field)
    for key in [key for key in options if key in table]:
        with table[key].blamed():
            if key == "reference":
                Mode.from_data(options[key])
            else:
                along = {other: options.get(other) for other in _NEEDS.get(key, ())}
                _trial(**along, **{key: options[key]})
    return options


def environment(setting: ConfigValue | None) -> Variables:
    """Read an `env` table. TOML has no null, so `false` unsets a variable."""
    variables: Variables = {}
    if setting is not None:
        for name, value in setting.read(dict[str, Any]).items():
            if value is not False and type(value) not in (str, int):
                raise setting.child(name).error(f"give {name} as text in quotes, or as false to unset it")
            variables[name] = None if value is False else str(value)
            with setting.child(name).blamed():
                require_valid_variables({name: variables[name]}, "env")
    return variables


def _rules(table: ConfigTable, key: str) -> list[ConfigValue]:
    return table[key].tables() if key in table else []


def _select(rule: ConfigValue, table: ConfigTable, cells: list[MatrixCell]) -> list[MatrixCell]:
    wanted = {place: _spelling(axis, table[axis]) for place, axis in enumerate(AXES) if axis in table}
    chosen = [cell for cell in cells if all(cell[place] == value for place, value in wanted.items())]
    if not chosen:
        raise rule.error(f"this {rule.name} matches none of its case's checks; correct it, or remove it")
    return chosen


def _known_failures(rules: list[ConfigValue], cells: list[MatrixCell]) -> dict[MatrixCell, KnownFailure]:
    known: dict[MatrixCell, KnownFailure] = {}
    for rule in rules:
        table = rule.table((*AXES, *(field.name for field in fields(KnownFailure))))
        described = replace(rule, value={key: table[key].value for key in table if key not in AXES})
        failure = described.read(KnownFailure)
        for cell in _select(rule, table, cells):
            if known.setdefault(cell, failure) is not failure:
                raise rule.error(f"{' '.join(cell)} is a known failure twice; keep one")
    return known
