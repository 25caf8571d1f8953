"""A serving engine's keyword arguments, translated into modes. Imports no torch."""
