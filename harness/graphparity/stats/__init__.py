"""Noise, limits and fits, in pure numpy. `constants.py` holds every number that can change a verdict."""
