"""torch.export and AOTInductor around a tensor function."""
