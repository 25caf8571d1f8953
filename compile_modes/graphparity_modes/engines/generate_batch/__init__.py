"""transformers' continuous batching, as an engine."""
