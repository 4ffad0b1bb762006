"""Rounding sizes to multiples and to powers of two."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, step: int) -> int:
    return ceil_div(a, step) * step


def power_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def power_below(n: float) -> int:
    """The greatest power of two that is at most `n`, or 1."""
    return 1 << max(int(n), 1).bit_length() - 1
