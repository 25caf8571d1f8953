"""From a mismatch to its trigger, its ingredient, its place in the model and a reproduction."""
