from dataclasses import dataclass

from graphparity.base.dotted import is_reference, resolve_function
from graphparity.engine import Engine
from graphparity.errors import UsageError
from graphparity.mode import Mode, Stage, spell_precision
from graphparity.runner import RunSpec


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

    def __post_init__(self) -> None:
        super().__post_init__()
        spell_precision(self)
        if not is_reference(self.factory):
            raise UsageError(f'port takes a factory as "package.module:name", not {self.factory!r}')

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
