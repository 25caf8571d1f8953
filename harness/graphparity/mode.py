"""Public: what a mode of one's own is built from."""

from graphparity.base.mode import Mode
from graphparity.base.part import Part, Stage, Traits, literal

__all__ = ["Mode", "Part", "Stage", "Traits", "literal"]
