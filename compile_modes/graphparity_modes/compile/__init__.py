"""The `compile` mode: torch.compile around the step function."""
