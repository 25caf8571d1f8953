"""Data types and utilities that every other folder shares. Nothing here runs a model."""

__version__ = "0.1.0"
