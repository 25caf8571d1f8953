"""Speculative decoding: something cheap proposes tokens, and the model scores them in one pass."""
