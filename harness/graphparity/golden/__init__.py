"""Golden files: the reference's numbers, kept, so that both sides drifting together is seen."""
