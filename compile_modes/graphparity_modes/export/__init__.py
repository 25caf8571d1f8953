"""The `export` mode: torch.export and AOTInductor around the step function."""
