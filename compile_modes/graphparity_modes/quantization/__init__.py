"""`--quantization`: torchao, applied to both sides of a check."""
