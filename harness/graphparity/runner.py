"""Public: what an engine's runner is given, and what it must answer."""

from graphparity.base.runner import UNKNOWN_VOCABULARY, Facts, Runner, RunSpec

__all__ = ["UNKNOWN_VOCABULARY", "Facts", "RunSpec", "Runner"]
