"""Plain values, users' files and names, which every other folder shares. Nothing here runs a model."""

__version__ = "0.1.0"
