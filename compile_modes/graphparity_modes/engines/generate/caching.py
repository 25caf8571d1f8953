"""What `generate` did with its cache and its prefill, as evidence for the options that were set."""

from typing import Any

from graphparity.trace import Features
from graphparity_modes.engines.generate.part import Generate

_ORDINARY = "DynamicCache"
# Every other name is an old one for the static cache.
_CLASSES = {
    "dynamic": _ORDINARY,
    "offloaded": _ORDINARY,
    "quantized": "QuantizedCache",
    "paged": "PagedAttentionCache",
}


class CacheWatch:
    """Sees the cache and the prefill of each call of generate."""

    def __init__(self, part: Generate) -> None:
        self._part, self._cache = part, "none"
        self._chunked = self._lengthened = self._decoded = False

    def see(self, cache: Any, first_width: int, width: int, steps: int) -> None:
        """`first_width` is that of the first forward pass, and `width` that of the prompts."""
        if cache is not None:
            self._cache = "offloaded " * bool(getattr(cache, "offloading", False)) + type(cache).__name__
        lengths = [getattr(layer, "max_cache_len", 0) for layer in getattr(cache, "layers", ())]
        self._lengthened |= self._part.max_cache_len == max(lengths, default=0) >= width + steps
        self._chunked |= first_width < width
        self._decoded |= steps > 1

    def features(self, against_no_cache: bool) -> Features:
        """The default cache is no fast path, except beside a reference that has none."""
        part = self._part
        chosen = not part.use_cache or part.cache_implementation not in (None, "dynamic")
        return {
            "cache": (chosen or against_no_cache) and self._cache,
            "cache length": self._lengthened and str(part.max_cache_len),
            "cache config": self._quantized and bool(part.cache_config) and str(part.cache_config),
            "prefill in chunks of": self._chunked and str(part.prefill_chunk_size),
        }

    def doubts(self) -> list[str]:
        part, asked = self._part, self._part.cache_implementation or ""
        expected = "offloaded " * ("offloaded" in asked) + _CLASSES.get(asked, "StaticCache")
        causes = {}
        if asked and self._cache != expected:
            causes["cache_implementation"] = (
                f"generate's cache was {self._cache}; choose another, or remove it"
            )
        elif asked == "quantized" and not self._decoded:
            causes["cache_implementation"] = "only decode reads quantized values; use 2 steps or more"
        if not part.use_cache and self._cache != "none":
            causes["use_cache"] = f"generate kept a {self._cache} all the same; remove it"
        if part.cache_config and not self._quantized:
            causes["cache_config"] = 'only cache_implementation="quantized" reads it; set that, or remove it'
        if part.max_cache_len and not self._lengthened:
            causes["max_cache_len"] = (
                "it lengthened no static cache; use one, and a length above the prompt plus the steps"
            )
        if part.prefill_chunk_size and not self._chunked:
            fix = (
                "check it without speculation" if part.speculates else "use smaller chunks, or longer prompts"
            )
            causes["prefill_chunk_size"] = f"no prompt was split; {fix}"
        return [f"{option} had no effect: {cause}" for option, cause in causes.items()]

    @property
    def _quantized(self) -> bool:
        return self._cache == _CLASSES["quantized"]
