"""AMX's instructions in plain vector code, as Intel's manual defines them, for CPUs without it."""

from ggpy_cpu.kernels.vector import halves
from ggpy_cpu.kernels.vector.code import Code, Pointer
from ggpy_cpu.kernels.vector.values import Value

ROWS = WORDS = 16
ODD_HALF = 0xFFFF0000


class EmulatingCode(Code):
    """Every tile has 16 rows of 64 bytes. Subnormals are kept, where the real unit flushes them."""

    tiles = None

    def call(self, name, arguments, like=None):
        emulated = EMULATED.get(name.removeprefix("llvm.x86."))
        if emulated is None or "amx-tile" in self.target.features:
            return super().call(name, arguments, like)
        return emulated(self, *arguments)

    def row(self, tile: Value, number: Value) -> Pointer:
        return self.tiles.at((number + int(tile.name) * ROWS) * WORDS)


def configure(code, _):
    code.tiles = Pointer(code.on_stack(f"[{8 * ROWS * WORDS} x i32]"), "i32")


def zero(code, tile):
    for row in code.loop(0, ROWS):
        code.row(tile, row).store(code.constant(0, "i32", WORDS))


def load(code, tile, address, stride):
    for row in code.loop(0, ROWS):
        code.row(tile, row).store(Pointer(address, "i8").at(row * stride).cast("i32").load(WORDS))


def store(code, tile, address, stride):
    for row in code.loop(0, ROWS):
        Pointer(address, "i8").at(row * stride).cast("i32").store(code.row(tile, row).load(WORDS))


def multiply(code, sums, left, right):
    for row in code.loop(0, ROWS):
        total = code.row(sums, row).cast("f32")
        for k in code.loop(0, WORDS):
            a, b = code.row(left, row).at(k).load(), code.row(right, k).load(WORDS)
            even = (a << 16).view("float") * (b << 16).view("float")
            odd = (a & ODD_HALF).view("float") * (b & ODD_HALF).view("float")
            total.store(total.load(WORDS) + (even + odd))


def convert(_, high, low):
    return halves.narrowed(low.shuffle(range(2 * WORDS), high), "bf16")


EMULATED = {
    "ldtilecfg": configure,
    "tilerelease": lambda code: None,
    "tilezero": zero,
    "tileloadd64": load,
    "tileloaddt164": load,
    "tilestored64": store,
    "tdpbf16ps": multiply,
    "avx512bf16.cvtne2ps2bf16.512": convert,
}
