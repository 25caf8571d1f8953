"""vLLM through its offline `LLM` class."""
