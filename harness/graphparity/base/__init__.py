"""The values that every other folder shares, and the plumbing under them. Nothing here runs a model."""

__version__ = "0.1.0"
