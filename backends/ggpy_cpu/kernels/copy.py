"""Copying bytes."""

from ggpy_cpu.launch import Call
from ggpy_cpu.native import native
from ggpy_cpu.target import Target
from ggpy_cpu.vector.code import Code

ITEM_BYTES = 16384


def copy_call(target: Target, source: int, destination: int, nbytes: int) -> Call:
    fields = {"source": source, "destination": destination, "nbytes": nbytes}
    return Call(native(target, _copy), fields, -(-nbytes // ITEM_BYTES), nbytes)


def _copy(code: Code) -> None:
    start, stop = (item * ITEM_BYTES for item in code.items())
    source, destination = (code.buffer(name, "i8").at(start) for name in ("source", "destination"))
    destination.copy(source, stop.at_most(code.field("nbytes")) - start)
