"""Filling the slots of a skeleton, in any C-like language."""

import functools
import struct
from collections.abc import Sequence
from importlib import resources
from string import Template


@functools.cache
def kernel_file(package: str, name: str) -> str:
    return (resources.files(package) / "kernels" / name).read_text("utf-8")


def filled_file(package: str, skeleton: str, /, **slots: object) -> str:
    spelled = {k: str(v).lower() if isinstance(v, bool) else v for k, v in slots.items()}
    return Template(kernel_file(package, skeleton)).substitute(spelled)


def float_literal(number: float) -> str:
    (bits,) = struct.unpack("<I", struct.pack("<f", number))
    return f"float_bits({bits:#x}u) /* {number:.7g} */"


def branches(selector: str, bodies: Sequence[tuple[int, str]]) -> str:
    """Each body runs for the values of the selector below its bound, and past the last bound."""
    return " else ".join(f"if ({selector} < {bound}) {{\n{body}\n}}" for bound, body in bodies)
