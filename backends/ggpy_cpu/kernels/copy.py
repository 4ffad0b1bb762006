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
    places = [code.buffer(name, "i8").at(start).address for name in ("destination", "source")]
    count = stop.at_most(code.field("nbytes")) - start
    code.call("llvm.memcpy.p0.p0.i64", [*places, count, code.constant(0, "i1")])
