"""Runners that drive an engine. Only `generate` and what runs inside vLLM import torch."""
