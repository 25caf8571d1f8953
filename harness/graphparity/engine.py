"""An engine is a part that runs the model itself, as vLLM does, and combines with no other part."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from graphparity.base.serving import Serving
from graphparity.environment import Variables, is_secret
from graphparity.errors import UsageError
from graphparity.mode import Mode, Part, Stage

# These say where an engine runs, or what it logs and keeps, and choose no fast path.
_PLAIN_VARIABLE = re.compile(
    r"HF_\w+|(PYTHON|LD_LIBRARY_)?PATH|HOME|TMPDIR|PYTHONUNBUFFERED|TOKENIZERS_PARALLELISM|TORCH_LOGS"
    r"|\w+_(VISIBLE_DEVICES|NUM_THREADS|THREADS_BIND|PORT|HOST|HOST_IP|PROXY|TIMEOUT|DIR|ROOT|HOME|OFFLINE"
    r"|LOG_LEVEL|LOGGING_LEVEL|VERBOSITY|USAGE_STATS|KVCACHE_SPACE|ALLOC_CONF)",
    re.IGNORECASE,
)
PROOF = "calls of "  # begins the name of a feature that is a function which a plugin named


@dataclass(frozen=True)
class Setting:
    """One option, flag or variable of an engine. Where the sides differ in it, a pass needs proof of it."""

    name: str  # as the user wrote it
    value: str | None = field(repr=False)  # it may be a secret
    shown_by: tuple[str, ...] = ()  # the features that it changes
    turns_off: bool = False
    needs_proof: bool = True  # not a port or a memory limit, nor an option that the runner itself proves


Settings = dict[str, Setting]  # by a key that is the same for every spelling


@dataclass(frozen=True, kw_only=True)
class Engine(Part):
    """Base class of engines. Its runner reports the fast paths that were used in `Trace.features`."""

    stage = Stage.ENGINE
    updates_weights: ClassVar[bool] = False  # its runner honours `Batch.updated`
    takes_images: ClassVar[bool] = False
    # Otherwise its worker starts bare: it sees every accelerator, and imports torch only if it must.
    preloads: ClassVar[bool] = False

    env: Variables = field(default_factory=dict, metadata={"variables": True})  # for this side alone
    # A field that does not change what runs is left out of ==, so that it cannot make a side differ
    # from its own reference.
    waive_evidence: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        require_valid_variables(self.env, f"{self.name}.env")

    @property
    def is_port(self) -> bool:
        """Whether it is checked for being the same model, and so needs no proof of a fast path."""
        return False

    @property
    def follows_dtype(self) -> bool:
        """Whether the case's dtype decides what it computes in."""
        return True

    def own_reference(self) -> Mode:
        """The reference mode to use when the user names none."""
        return Mode()

    def scheduled(self, serving: Serving) -> "Engine":
        """This engine with that token budget and prefix cache, for `invariance`."""
        raise UsageError(f"{self.name} has no scheduler that can be set")

    def compared_settings(self) -> Settings | None:
        """All in which this side may differ from another. None if it was started elsewhere."""
        written = self.arguments()
        settings = {
            own.name: Setting(own.name, str(written[own.name]), needs_proof=False)
            for own in fields(self)
            if own.compare and own.name in written and own.name != "env"
        }
        return settings | variable_settings(self.env)

    def switches(self) -> dict[str, Any]:
        """The settings that `explain` may set one by one, each under the name that it shows."""
        written = self.arguments().keys() - {"env"}
        own = {
            each.name: getattr(self, each.name)
            for each in fields(self)
            if each.compare and each.name in written
        }
        return own | variable_switches(self.env)

    def switched(self, switches: Mapping[str, Any]) -> "Engine":
        """This engine with these settings in place of its own."""
        variables, own = split_variables(switches)
        kept = {
            each.name: getattr(self, each.name) for each in fields(self) if each.init and not each.compare
        }
        return type(self)(**kept, **own, env=variables)


def variable_switches(variables: Variables) -> dict[str, Any]:
    return {f"${name}": value for name, value in variables.items()}


def split_variables(switches: Mapping[str, Any]) -> tuple[Variables, dict[str, Any]]:
    variables = {name[1:]: value for name, value in switches.items() if name.startswith("$")}
    return variables, {name: value for name, value in switches.items() if not name.startswith("$")}


def variable_settings(variables: Variables) -> Settings:
    return {
        f"${name}": Setting(
            f"the variable {name}",
            value,
            needs_proof=not (is_secret(name, value) or _PLAIN_VARIABLE.fullmatch(name)),
        )
        for name, value in variables.items()
    }


def engine_of(mode: Mode) -> Engine | None:
    return next((part for part in mode.parts if isinstance(part, Engine)), None)


def default_reference(modes: tuple[Mode, ...]) -> Mode:
    each = [engine.own_reference() if (engine := engine_of(mode)) else Mode() for mode in modes]
    if not all(reference.parts for reference in each):
        return Mode()
    if any(reference != each[0] for reference in each):
        raise UsageError("these modes have different eager references; name one with --reference")
    return each[0] if each else Mode()


def require_valid_variables(variables: Variables, where: str) -> None:
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + (value or ""):
            raise UsageError(f"{where}: {name!r} cannot be a variable; remove any = or NUL character")
