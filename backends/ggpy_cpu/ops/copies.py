"""Launches copies of bytes."""

from ggpy_cpu.kernels.copy import ITEM_BYTES, copy_bytes
from ggpy_cpu.runtime.compiler import native
from ggpy_cpu.runtime.launch import Call
from ggpy_cpu.target import Target


def copy_call(target: Target, source: int, destination: int, nbytes: int) -> Call:
    fields = {"source": source, "destination": destination, "nbytes": nbytes}
    return Call(native(target, copy_bytes), fields, -(-nbytes // ITEM_BYTES), nbytes)
