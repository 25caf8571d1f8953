"""From a model's name to a transformers model and its tokenizer."""
