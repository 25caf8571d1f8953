"""Stored baselines and results. `migrate.py` alone knows the files of earlier releases."""
