"""Public: the base class of an engine of one's own."""

from graphparity.base.engine import Engine, default_reference, engine_of

__all__ = ["Engine", "default_reference", "engine_of"]
