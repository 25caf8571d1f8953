"""Factories of models that test the limits of speculation."""

from graphparity_modes.models.tiny import build_tiny


def short_context():
    model = build_tiny("tiny:llama,layers=2")
    model.config.max_position_embeddings = 20
    return model


def other_vocabulary():
    model = build_tiny("tiny:llama,layers=1")
    model.resize_token_embeddings(300, mean_resizing=False)
    return model


def recurrent():
    return build_tiny("tiny:lfm2")
