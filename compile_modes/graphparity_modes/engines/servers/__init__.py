"""Engines behind HTTP: one runner, and a dialect for each engine."""
