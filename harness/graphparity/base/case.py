"""A case: the model, modes, workload options and tolerance to check, validated on construction."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from graphparity.base.engine import default_reference, engine_of, require_valid_variables
from graphparity.base.environment import Variables, without_secrets
from graphparity.base.errors import UsageError
from graphparity.base.limits import MAX_BATCH_SIZE, MAX_PROMPTS, MAX_STEPS, MAX_TOP_K, require_comparable_size
from graphparity.base.mode import Mode
from graphparity.base.prompt import Prompt, as_prompt, require_length
from graphparity.base.sampling import Sampling
from graphparity.base.schema import fields_to_data, from_data

Effort = Literal["quick", "default", "thorough"]

FULL_PRECISION = "float32"
DTYPES = (FULL_PRECISION, "bfloat16", "float16")
_DTYPE_ALIASES = {
    "float": "float32",
    "fp32": "float32",
    "bf16": "bfloat16",
    "half": "float16",
    "fp16": "float16",
}

_NOT_WITH_SAMPLING = (
    "reference",
    "golden_answers",
    "update_weights",
    "atol",
    "decode_atol",
    "exact",
    "strict_prefill",
    "modules",
)

_RANGES = {
    "steps": (1, MAX_STEPS),
    "batch_size": (1, MAX_BATCH_SIZE),
    "top_k": (1, MAX_TOP_K),
    "seed": (0, 2**63 - 1),
}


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


@dataclass(frozen=True)
class Case:
    model: str
    modes: tuple[Mode, ...]  # the candidates; there are none when one side is run alone
    reference: Mode = field(default_factory=Mode)
    dtype: str = FULL_PRECISION
    device: str = "cpu"
    quantization: str | None = None
    trust_remote_code: bool = False
    # The workload. With no prompts, it is built from the mode and the model.
    prompts: tuple[Prompt, ...] | None = None
    prompt_file: str | None = None  # where they were read from, for the rerun command
    prompt_field: str | None = None  # which of that file's fields, likewise
    golden_answers: tuple[str, ...] | None = None  # what each prompt's continuation begins with
    steps: int | None = None
    batch_size: int | None = None
    effort: Effort = "default"
    seed: int = 0
    update_weights: bool = False  # midway, every side's weights change in place
    sampling: Sampling | None = None  # the candidate draws its tokens, and the oracle judges the draws
    # The rule. With no atol, the tolerance is measured.
    atol: float | None = None
    decode_atol: float | None = None
    exact: bool = False  # log-probabilities must agree bit for bit
    top_k: int = 20
    strict_prefill: bool = False
    twin: bool = True
    modules: bool | None = None  # judge each module on its own input; by default, where rounding is coarse
    # As release e2926fc loaded a factory's model, and so as its golden files and traces need it.
    round_all_weights: bool = False
    cache: bool | None = None  # keep the baseline between runs; by default, unless it runs the user's code
    fail_fast: bool = False  # stop at the first sure finding
    # The workers.
    timeout: float = 900.0
    env: Variables = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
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
            raise UsageError(f"two sides are both {alike} but for a secret; give it one value, or rename it")
        object.__setattr__(self, "modes", tuple(distinct.values())[1:])

    def _validate_numbers(self) -> None:
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise UsageError(f"{name} must be from {low} to {high}, not {value}")
        for name in ("atol", "decode_atol"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise UsageError(f"{name} must be a finite number, 0 or more, not {value}")
        if not 0 < self.timeout < math.inf:
            raise UsageError(f"timeout must be a number of seconds above 0, not {self.timeout}")

    def _validate_switches(self) -> None:
        for name in _NOT_WITH_SAMPLING if self.sampling else ():
            if (value := getattr(self, name)) is not None and value is not False and value != Mode():
                flag = f"--{name.replace('_', '-')}"
                raise UsageError(
                    f"--sampling judges draws by the oracle, and has no use for {flag}; keep one"
                )
        if self.exact and (self.atol or self.decode_atol):
            raise UsageError("--exact allows no error, and a tolerance is given too; keep one")
        if self.update_weights and self.golden_answers:
            raise UsageError("other weights give other answers; remove golden_answers or --update-weights")
        for engine in filter(None, map(engine_of, (self.reference, *self.modes))):
            if self.update_weights:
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
            require_length(prompt, f"prompt {number}")
            if not prompt:
                raise UsageError(f"prompt {number} is empty; give it at least one token, or remove it")


def _has_fields(prompt: Any) -> bool:
    """Whether a prompt is a mapping or a list of messages, rather than text or token ids."""
    return isinstance(prompt[0] if isinstance(prompt, list | tuple) and prompt else prompt, Mapping)


def _validate_answers(prompts: Sequence[object], answers: Sequence[str] | None) -> None:
    if answers is not None and len(answers) != len(prompts):
        raise UsageError(f"{len(prompts)} prompts have {len(answers)} golden_answers; give one each")
    if answers is not None and not all(answers):
        raise UsageError("a golden answer is empty, and any text would match it; write the expected text")


def dtype_name(given: str) -> str:
    name = given.lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in DTYPES:
        raise UsageError(f"unknown dtype {given!r}; choose from {', '.join(DTYPES)}")
    return name
