from dataclasses import dataclass

from graphparity.base.dotted import is_reference, resolve_function
from graphparity.base.periods import period_in_code
from graphparity.base.serving import Serving
from graphparity.engine import Engine
from graphparity.errors import UsageError
from graphparity.mode import Mode, Stage, Traits, spell_precision
from graphparity.runner import RunSpec

_MOST = {"block": 1024, "budget": 2**16}


@dataclass(frozen=True)
class Port(Engine):
    """Another implementation of MODEL: the function, decoder or engine that a factory of yours returns."""

    name = "port"
    example = 'port("pkg:factory"), port("pkg:factory", precision="int8")'
    runner = "graphparity_modes.port.runner:open_port"
    preloads = joins = True
    _unnamed = "factory"

    factory: str
    precision: str | None = None  # if it is not the check's dtype
    # An engine's tokens in a cache block and in a step. Either one aims the workload at its scheduler.
    block: int | None = None
    budget: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        spell_precision(self)
        if not is_reference(self.factory):
            raise UsageError(f'port takes a factory as "package.module:name", not {self.factory!r}')
        for name, most in _MOST.items():
            if (value := getattr(self, name)) is not None and not 1 <= value <= most:
                raise UsageError(f"port.{name} must be from 1 to {most:,}, not {value}")

    @property
    def traits(self) -> Traits:
        serving = Serving(self.block or Serving.block, self.budget or Serving.budget)
        return Traits(
            serving=serving if self.block or self.budget else None, period=period_in_code(self.factory)
        )

    @property
    def is_port(self) -> bool:
        return True

    def refuse(self, mode: Mode) -> None:
        if mode.at(Stage.LAUNCH):
            raise UsageError("tp cannot shard a port; let the port start its own ranks")

    def compared_settings(self) -> None:
        """Two ports have no settings in common."""

    def preflight(self, spec: RunSpec) -> None:
        if spec.case.quantization:
            raise UsageError(
                '--quantization cannot reach a port; declare its own with precision="int8" or the like'
            )
        resolve_function(self.factory, "model", "dtype", "device")
