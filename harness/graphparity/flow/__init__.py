"""Runs sides: a reference with its noise, a candidate, its modules and its twin."""
