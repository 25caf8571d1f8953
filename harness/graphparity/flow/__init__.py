"""The one flow: run the reference, measure its noise, run a candidate, judge it. `run.py` shows it whole."""
