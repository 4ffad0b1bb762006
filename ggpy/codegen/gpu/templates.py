"""Reads kernel templates and fills their `$slots`, in any C-like language."""

import functools
import struct
from collections.abc import Sequence
from importlib import resources
from string import Template


@functools.cache
def kernel_file(package: str, name: str) -> str:
    return (resources.files(package) / "kernels" / name).read_text("utf-8")


def render_file(package: str, template: str, /, **slots: object) -> str:
    spelled = {k: str(v).lower() if isinstance(v, bool) else v for k, v in slots.items()}
    return Template(kernel_file(package, template)).substitute(spelled)


def float_literal(number: float) -> str:
    (bits,) = struct.unpack("<I", struct.pack("<f", number))
    return f"float_bits({bits:#x}u) /* {number:.7g} */"


def branches(selector: str, bodies: Sequence[tuple[int, str]]) -> str:
    """An if-else chain. Each body runs for selectors from the previous bound up to its own."""
    return " else ".join(f"if ({selector} < {bound}) {{\n{body}\n}}" for bound, body in bodies)
