"""Everything in graphparity that touches torch, transformers, triton or an engine."""
