"""Public: what an engine's runner returns."""

from graphparity.base.trace import Bools, Features, Floats, Guide, Ints, Path, Step, Trace

__all__ = ["Bools", "Features", "Floats", "Guide", "Ints", "Path", "Step", "Trace"]
