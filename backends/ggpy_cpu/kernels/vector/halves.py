"""Conversion between f32 and the bits of the 16-bit floats."""

from ggpy_cpu.kernels.vector.values import Value

_INFINITY = 0x7F800000
_REBIAS = (127 - 15) << 23


def _has_f16(x: Value) -> bool:
    """Without the instructions, LLVM calls a library that may not be there."""
    return not {"f16c", "neon"}.isdisjoint(x.code.target.features.split())


def widened(stored: Value, dtype: str) -> Value:
    if dtype not in ("f16", "bf16"):
        return stored
    if dtype == "f16" and _has_f16(stored):
        return stored.view("half").to("float")
    bits = stored.to("i32", signed=False)
    if dtype == "bf16":
        return (bits << 16).view("float")
    size = bits & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).select(size.like(2 * _REBIAS), _REBIAS)
    subnormal = (size.to("float") * 2.0**-24).view("i32")
    return ((size < 0x400).select(subnormal, normal) | (bits & 0x8000) << 16).view("float")


def narrowed(x: Value, dtype: str) -> Value:
    """Rounded to the nearest, and to even on a tie."""
    if dtype not in ("f16", "bf16"):
        return x
    if dtype == "f16" and _has_f16(x):
        return x.to("half").view("i16")
    bits = x.view("i32")
    size = bits & 0x7FFFFFFF
    if dtype == "bf16":
        rounded = (size > _INFINITY).select(0x7FC0, _shifted(size, 16))
    else:
        normal = _shifted(size - _REBIAS, 13).at_most(0x7C00)
        # The sum's last place is worth 2 ** -24, as a subnormal's is.
        subnormal = (abs(x) + 0.5).view("i32") - 0x3F000000
        rounded = (size > _INFINITY).select(0x7E00, (abs(x) < 2.0**-14).select(subnormal, normal))
    return (rounded | (bits >> 16) & 0x8000).to("i16")


def both_to_bf16(a: Value, b: Value) -> Value:
    """Two vectors of 16 in one, by AVX-512's instruction, which takes subnormals as zero."""
    like = Value(a.code, "poison", "bfloat", 32)
    return a.code.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", [b, a], like).view("i16")


def _shifted(size: Value, places: int) -> Value:
    return (size + ((1 << places - 1) - 1) + ((size >> places) & 1)) >> places
