"""What would this check have caught? Faults are injected into the real candidate, one at a time."""
