"""The precisions that a side may declare: a dtype, or a scheme of quantization."""

from dataclasses import dataclass

from graphparity.errors import unknown

FULL_PRECISION = "float32"
DTYPES = (FULL_PRECISION, "bfloat16", "float16")
DTYPE_ALIASES = {
    "float": "float32",
    "fp32": "float32",
    "bf16": "bfloat16",
    "half": "float16",
    "fp16": "float16",
}


@dataclass(frozen=True)
class Quantized:
    """What a scheme rounds. Each group of a row has a scale of its own; with no group, each whole row has."""

    weight_bits: int
    activation_bits: int | None = None
    group: int | None = None
    floats: bool = False  # its 8 bits are float8's


QUANTIZED = {
    "int8": Quantized(8, 8),
    "int8-weights": Quantized(8),
    "int4-weights": Quantized(4, group=32),
    "fp8": Quantized(8, 8, floats=True),
    # llama.cpp's, which rounds the activations of a quantized matmul too.
    **{f"int{bits}-blocks": Quantized(bits, 8, group=32) for bits in (8, 6, 5, 4, 3, 2)},
}
_ALIASES = DTYPE_ALIASES | {"w8a8": "int8", "w8a16": "int8-weights", "w4a16": "int4-weights", "float8": "fp8"}


def canonical_precision(given: str) -> str:
    name = given.strip().lower().removeprefix("torch.").replace("_", "-")
    if (name := _ALIASES.get(name, name)) not in (*DTYPES, *QUANTIZED):
        raise unknown("precision", given, [*DTYPES, *QUANTIZED])
    return name
