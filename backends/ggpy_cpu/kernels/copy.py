"""The kernel that copies bytes."""

from ggpy_cpu.kernels.vector.code import Code

ITEM_BYTES = 16384


def copy_bytes(code: Code) -> None:
    start, stop = (item * ITEM_BYTES for item in code.items())
    source, destination = (code.buffer(name, "i8").at(start) for name in ("source", "destination"))
    destination.copy(source, stop.at_most(code.field("nbytes")) - start)
