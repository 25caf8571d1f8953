"""The example kernel inside a model, with a fault."""

from rms_norm import fused_rms_norm, use_in_model


def wrong_epsilon(model):
    use_in_model(model, lambda x, weight, eps: fused_rms_norm(x, weight, 0.01))
