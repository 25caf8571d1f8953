"""A case: the model, modes, workload options and tolerance to check, validated on construction."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Annotated, Any, Literal

from graphparity.base import registry
from graphparity.base.inputs import SEEDED_ADAPTER
from graphparity.base.precisions import DTYPE_ALIASES, DTYPES, FULL_PRECISION
from graphparity.base.prompt import Prompt, as_prompt, require_prompt_length
from graphparity.base.sampling import Samplings
from graphparity.base.schema import defaults_of, fields_to_data, from_data
from graphparity.base.sizes import MAX_BATCH_SIZE, MAX_PROMPTS, MAX_STEPS, MAX_TOP_K, require_comparable_size
from graphparity.engine import default_reference, engine_of, require_valid_variables
from graphparity.environment import Variables, without_secrets
from graphparity.errors import UsageError
from graphparity.mode import Mode

Effort = Literal["quick", "default", "thorough"]


@dataclass(frozen=True)
class LLMTestCase:
    """A model, the prompts to try it on and, optionally, the text that each should produce."""

    model: str
    prompts: Sequence[str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]]
    golden_answers: Sequence[str] | None = None
    quantization: str | None = None

    def __post_init__(self) -> None:
        for name in ("prompts", "golden_answers"):
            if isinstance(getattr(self, name), str):
                raise UsageError(f"{name} must be a list, not one string; write [{getattr(self, name)!r}]")
        _validate_answers(self.prompts, self.golden_answers)


class Role(Flag):
    NONE = 0
    WORKLOAD = auto()  # it builds the workload, so a workload that is given replaces it
    STORED = auto()  # it decides a baseline's numbers, so a golden file is stale when it changes
    TWO_SIDED = auto()  # it concerns a comparison, and means nothing to one side alone
    GREEDY = auto()  # a sampled check has no use for it
    CANDIDATES = auto()  # the reference does the same whatever it is


@dataclass(frozen=True)
class Option:
    """How a field of `Case` is spelt and used. Flags, rerun commands and golden files are built from this."""

    help: str = ""  # without it, the option has no flag of its own name
    metavar: str = ""
    roles: Role = Role.NONE
    range: tuple[int, int] | None = None
    tried: tuple[Any, ...] = ()  # values with which the tests cross it with each other option
    repeats: bool = False  # its flag may be given several times


_SHAPE, _RULE = Role.WORKLOAD | Role.STORED, Role.TWO_SIDED | Role.GREEDY
_INPUT = _SHAPE | Role.GREEDY


@dataclass(frozen=True)
class Case:
    """The one table of options. Each is a keyword of `check` and a key of the config; most are flags too."""

    model: Annotated[str, Option(roles=Role.STORED)]
    modes: Annotated[tuple[Mode, ...], Option(roles=Role.CANDIDATES)]  # none when one side is run alone
    reference: Annotated[
        Mode,
        Option(
            "the mode to trust (default: eager)", "SPEC", _RULE | Role.STORED, tried=(registry.CHEAP_MODE,)
        ),
    ] = field(default_factory=Mode)
    dtype: Annotated[str, Option(", ".join(DTYPES), "D", Role.STORED, tried=DTYPES[1:])] = FULL_PRECISION
    device: Annotated[str, Option("as torch names it", "D")] = "cpu"
    quantization: Annotated[
        str | None,
        Option(
            "applied to both sides: int8, int8-dynamic, int4, float8...", "Q", Role.STORED, tried=("int8",)
        ),
    ] = None
    trust_remote_code: Annotated[bool, Option("run the code that comes with the model")] = False

    # With no prompts, the workload is built from the mode and the model.
    prompts: Annotated[
        tuple[Prompt, ...] | None, Option(roles=_SHAPE, tried=(["The sea " * 9, "def", [5, 6, 7]],))
    ] = None
    prompt_file: Annotated[str | None, Option(roles=Role.WORKLOAD)] = None  # for the rerun command
    prompt_field: Annotated[
        str | None, Option("the file's field or column, or several to join: a,b.c", "NAMES", Role.WORKLOAD)
    ] = None
    golden_answers: Annotated[
        tuple[str, ...] | None, Option("the text expected after each prompt", "LIST", _SHAPE | _RULE)
    ] = None
    steps: Annotated[
        int | None,
        Option("tokens for each request, counting the prefill token", "N", _SHAPE, (1, MAX_STEPS), (3,)),
    ] = None
    batch_size: Annotated[
        int | None,
        Option("the largest batch (default with prompts: 8)", "N", _SHAPE, (1, MAX_BATCH_SIZE), (1, 2)),
    ] = None
    effort: Annotated[
        Effort, Option("how far the built workload reaches", roles=_SHAPE, tried=("quick",))
    ] = "default"
    seed: Annotated[
        int, Option("the same seed builds the same workload", "N", Role.STORED, (0, 2**63 - 1), (3,))
    ] = 0
    update_weights: Annotated[
        bool, Option("midway, load other weights in place on every side", roles=_SHAPE | Role.GREEDY)
    ] = False
    sampling: Annotated[
        Samplings | None,
        Option(
            "check sampled decoding: 'temperature=0.8, top_p=0.9'; may repeat",
            "SETTINGS",
            tried=("top_p=0.9",),
            repeats=True,
        ),
    ] = None
    adapter: Annotated[
        tuple[str, ...],
        Option(
            "requests name this LoRA adapter, or none; may repeat",
            "DIR",
            _INPUT,
            tried=(["seeded:7"],),
            repeats=True,
        ),
    ] = ()
    adapters: Annotated[
        int | None,
        Option("requests name one of so many seeded LoRA adapters, or none", "N", _INPUT, (1, 64), (3,)),
    ] = None
    images: Annotated[
        bool | None,
        Option("some requests carry images (default: if the model and the mode take them)", roles=_INPUT),
    ] = None

    # With no atol, the tolerance is measured.
    atol: Annotated[
        float | None, Option("a fixed tolerance in place of the measured one", "X", _RULE, tried=(0.5,))
    ] = None
    decode_atol: Annotated[
        float | None, Option("the same for decode (default: twice --atol)", "X", _RULE, tried=(0.5,))
    ] = None
    exact: Annotated[bool, Option("log-probabilities must agree bit for bit", roles=_RULE)] = False
    top_k: Annotated[int, Option("tokens compared at each step", "K", Role.STORED, (1, MAX_TOP_K), (5,))] = 20
    strict_prefill: Annotated[bool, Option("a flipped prefill token fails even in a tie", roles=_RULE)] = (
        False
    )
    twin: Annotated[
        bool,
        Option("do not repeat a half-precision check in float32", roles=Role.TWO_SIDED | Role.CANDIDATES),
    ] = True
    modules: Annotated[
        bool | None,
        Option(
            "judge each module of a patched model on its own input (default: in half precision)",
            roles=_RULE | Role.CANDIDATES,
        ),
    ] = None
    # A stored baseline may ask for these.
    round_all_weights: Annotated[bool, Option()] = False  # even those that the model keeps in float32
    exact_answers: Annotated[bool, Option()] = False  # leaving a golden answer fails even at a tie

    cache: Annotated[
        bool | None,
        Option(
            "reuse the reference and its limits in later runs (default: unless it is an engine or your code)",
            roles=Role.CANDIDATES,
        ),
    ] = None
    fail_fast: Annotated[bool, Option("stop at the first sure finding", roles=Role.CANDIDATES)] = False
    timeout: Annotated[float, Option("a worker this long silent has hung", "S", tried=(600,))] = 900.0
    env: Annotated[Variables, Option(tried=({"A_SETTING": "1"},))] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", canonical_dtype(self.dtype))
        if not self.model.strip():
            raise UsageError("no model was named; give a hub id, a folder, tiny:llama or package:factory")
        self._validate_modes()
        self._validate_numbers()
        self._validate_prompts()
        self._validate_switches()
        require_valid_variables(self.env, "env")

    @staticmethod
    def build(**options: Any) -> "Case":
        """Build a case from plain values (a command line, a config or a caller). None means default."""
        given = {key: value for key, value in options.items() if value is not None}
        if given.get("prompt_field") and "prompt_file" not in given:
            raise UsageError("--prompt-field names a field of a prompt file; give the file, or remove it")
        if isinstance(given.get("model"), os.PathLike):
            given["model"] = os.fspath(given["model"])
        if "adapter" in given:
            folders = given["adapter"] if isinstance(given["adapter"], list | tuple) else [given["adapter"]]
            given["adapter"] = [os.fspath(x) if isinstance(x, os.PathLike) else x for x in folders]
        if "dtype" in given:
            given["dtype"] = str(given["dtype"])
        if "device" in given:
            given["device"] = str(given["device"])
        if isinstance(given.get("prompts"), list | tuple):
            given["prompts"] = [
                as_prompt(item, f"prompt {number}") if _has_fields(item) else item
                for number, item in enumerate(given["prompts"], start=1)
            ]
        if "reference" not in given and "modes" in given and "sampling" not in given:
            given["modes"] = from_data(tuple[Mode, ...], given["modes"], "case.modes")
            given["reference"] = default_reference(given["modes"])
        return from_data(Case, given, "case")

    @property
    def adapter_names(self) -> list[str]:
        seeded = (f"{SEEDED_ADAPTER}{number}" for number in range(self.adapters or 0))
        return list(dict.fromkeys((*self.adapter, *seeded)))

    def given(self, role: Role = Role.NONE) -> dict[str, Any]:
        """The options of this role that differ from their defaults."""
        return {
            name: value for name in options_of(role) if (value := getattr(self, name)) != DEFAULTS.get(name)
        }

    def to_data(self) -> dict[str, Any]:
        return fields_to_data(self) | {"env": without_secrets(self.env)}

    def _validate_modes(self) -> None:
        for mode in self.modes:
            if mode == self.reference:
                raise UsageError(f"{mode} is its own reference, which proves nothing; choose another mode")
        distinct = {str(mode): mode for mode in (self.reference, *self.modes)}
        if alike := next(
            (mode for mode in (self.reference, *self.modes) if distinct[str(mode)] != mode), None
        ):
            raise UsageError(
                f"two sides are both {alike} but for a secret; give it one value, or if it is "
                "a setting, a name that ends in _MODE"
            )
        object.__setattr__(self, "modes", tuple(distinct.values())[1:])

    def _validate_numbers(self) -> None:
        for name, value in self.given().items():
            if (ends := OPTIONS[name].range) and not ends[0] <= value <= ends[1]:
                raise UsageError(f"{name} must be from {ends[0]} to {ends[1]}, not {value}")
        for name in ("atol", "decode_atol"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise UsageError(f"{name} must be a finite number, 0 or more, not {value}")
        if not 0 < self.timeout < math.inf:
            raise UsageError(f"timeout must be a number of seconds above 0, not {self.timeout}")

    def _validate_switches(self) -> None:
        for name in self.given(Role.GREEDY) if self.sampling else ():
            if getattr(self, name) is not False:
                raise UsageError(
                    f"--sampling judges draws by the oracle, and has no use for {flag_of(name)}; keep one"
                )
        if self.exact and (self.atol or self.decode_atol):
            raise UsageError("--exact allows no error, and a tolerance is given too; keep one")
        if self.adapter_names and self.golden_answers:
            raise UsageError("each adapter gives other answers; remove golden_answers or the adapters")
        if self.update_weights and self.golden_answers:
            raise UsageError("other weights give other answers; remove golden_answers or --update-weights")
        for engine in filter(None, map(engine_of, (self.reference, *self.modes))):
            if self.update_weights and not engine.updates_weights:
                raise UsageError(
                    f"{engine.name} is an engine, whose weights cannot be updated; use another mode"
                )

    def _validate_prompts(self) -> None:
        _validate_answers(self.prompts or (), self.golden_answers)
        if self.prompts is None:
            return
        if not 1 <= len(self.prompts) <= MAX_PROMPTS:
            raise UsageError(f"give from 1 to {MAX_PROMPTS} prompts, not {len(self.prompts)}")
        require_comparable_size(len(self.prompts) * (self.steps or 1), self.top_k)
        for number, prompt in enumerate(self.prompts, start=1):
            require_prompt_length(prompt, f"prompt {number}")
            if not prompt:
                raise UsageError(f"prompt {number} is empty; give it at least one token, or remove it")


OPTIONS: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in Case.__annotations__.items()}
DEFAULTS = defaults_of(Case)


def options_of(role: Role) -> list[str]:
    return [name for name, option in OPTIONS.items() if role in option.roles]


def flag_of(name: str) -> str:
    return f"--{'no-' * (DEFAULTS.get(name) is True)}{name.replace('_', '-')}"


def _has_fields(prompt: Any) -> bool:
    """Whether a prompt is a mapping or a list of messages, rather than text or token ids."""
    return isinstance(prompt[0] if isinstance(prompt, list | tuple) and prompt else prompt, Mapping)


def _validate_answers(prompts: Sequence[object], answers: Sequence[str] | None) -> None:
    if answers is not None and len(answers) != len(prompts):
        raise UsageError(f"{len(prompts)} prompts have {len(answers)} golden_answers; give one each")
    if answers is not None and not all(answers):
        raise UsageError("a golden answer is empty, and any text would match it; write the expected text")


def canonical_dtype(given: str) -> str:
    name = given.lower().removeprefix("torch.")
    name = DTYPE_ALIASES.get(name, name)
    if name not in DTYPES:
        raise UsageError(f"unknown dtype {given!r}; choose from {', '.join(DTYPES)}")
    return name
