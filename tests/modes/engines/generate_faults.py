"""Faults for `generate` to run into."""

from graphparity_modes.models.tiny import build_tiny


def skewing_backend(graph, inputs):
    """A compiler whose logits are 5% too large."""

    def run(*arguments):
        return [
            out * 1.05 if hasattr(out, "shape") and out.shape[-1:] == (264,) else out
            for out in graph(*arguments)
        ]

    return run


def crops_badly():
    """A model whose cache shifts its keys when it drops a rejected draft."""
    import transformers

    from graphparity_modes.models.tiny import build_tiny

    crop = transformers.DynamicCache.crop

    def faulty(cache, count):
        for layer in cache.layers:
            layer.keys = layer.keys.roll(1, dims=-2) if count < 0 else layer.keys
        return crop(cache, count)

    transformers.DynamicCache.crop = faulty
    return build_tiny("tiny:llama")


def pages_badly():
    """A model whose paged cache hands back values that are 5% too large."""
    from transformers.generation.continuous_batching.cache import PagedAttentionCache

    from graphparity_modes.models.tiny import build_tiny

    update = PagedAttentionCache.update

    def faulty(*given, **named):
        keys, values = update(*given, **named)
        return keys, values * 1.05

    PagedAttentionCache.update = faulty
    return build_tiny("tiny:llama")


def loses_a_bit_plane():
    """The quantized cache stores 8 bits, and drops the low four of them as it reads."""
    from transformers.cache_utils import HQQQuantizedLayer

    stock = HQQQuantizedLayer._dequantize
    HQQQuantizedLayer._dequantize = lambda layer, held: stock(layer, (held[0] & 0xF0, held[1]))
    return build_tiny("tiny:llama")
