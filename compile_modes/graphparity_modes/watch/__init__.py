"""Records what happens inside a model: at its modules' boundaries, and op by op."""
