"""Golden files store the reference's numbers, to catch both sides drifting together."""
