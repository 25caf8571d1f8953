"""Each kind of check: a plan of what to run, and a list of judges."""
