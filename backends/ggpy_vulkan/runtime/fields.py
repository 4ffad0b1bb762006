"""The layout of a kernel's arguments. Buffers are addresses, so no descriptor limit applies."""

import functools
import struct
from collections.abc import Iterator, Mapping, Sequence

from ggpy_vulkan.runtime.launch import Field

CODES = {"int": "i", "uint": "I", "float": "f", "int64_t": "q", "address": "Q"}
HEADER = (Field("table", "address"), Field("first_block", "int"))
"""Every kernel's push constants start with these."""


def _placed(fields: Sequence[Field]) -> Iterator[tuple[str, int]]:
    """Each field's code for `struct`, with the padding that aligns it, and where it ends."""
    end = 0
    for field in fields:
        size = struct.calcsize(f"={CODES[field.type]}")
        padding = -end % size
        end += padding + size
        yield "x" * padding + CODES[field.type], end


def divided(
    fields: Sequence[Field], push_bytes: int
) -> tuple[tuple[Field, ...], tuple[Field, ...]]:
    """The first fields, which fit the push constants, and the rest, which cost a load more."""
    every = (*HEADER, *fields)
    count = sum(end <= push_bytes for _, end in _placed(every))
    return every[:count], every[count:]


def packed(fields: tuple[Field, ...], values: Mapping[str, float]) -> bytes:
    layout, names = _layout(fields)
    return layout.pack(*map(values.__getitem__, names))


@functools.lru_cache(4096)
def _layout(fields: tuple[Field, ...]) -> tuple[struct.Struct, list[str]]:
    codes = "".join(code for code, _ in _placed(fields))
    return struct.Struct(f"={codes}"), [field.name for field in fields]


def declarations(pushed: Sequence[Field], tabled: Sequence[Field]) -> str:
    members = " ".join(f"{field.type} {field.name};" for field in pushed)
    lines = [f"layout(push_constant) uniform Pushed {{ {members} }};"]
    if tabled:
        members = " ".join(f"{field.type} field{at};" for at, field in enumerate(tabled))
        lines.append(f"POINTER(16) readonly buffer Table {{ {members} }};")
        lines += (f"#define {x.name} Table(table).field{at}" for at, x in enumerate(tabled))
    return "\n".join(lines)
