"""Products and look-ups of the four bytes in each 32-bit lane, in each instruction set."""

from collections.abc import Sequence

from ggpy.quant.decoders import EACH_BYTE
from ggpy_cpu.kernels.vector.code import Code, Pointer
from ggpy_cpu.kernels.vector.values import Value
from ggpy_cpu.target import DotInstruction, Target

LARGEST_INPUT = 127


def widens(target: Target, levels: int) -> bool:
    """A pair of whole bytes' products would saturate `pmaddubsw`, so those go as 16 bits."""
    return levels > 128 and target.dot is DotInstruction.PAIRS


def zero_shift(target: Target, levels: int) -> int:
    """What `factors` takes from each weight, where the instruction wants them signed."""
    return 128 if levels > 128 and target.dot in (DotInstruction.SDOT, DotInstruction.PAIRS) else 0


def widened(word: Value) -> list[Value]:
    """Signed bytes in 16 bits: the first and third of each lane, and then the other two."""
    halves = word.view("i16")
    return [x.signed_shift(8).view("i32") for x in (halves << 8, halves)]


def factors(word: Value, levels: int) -> list[Value]:
    """Unsigned weights below `levels`, as the one or two words that `DotAccumulator` takes."""
    target = word.code.target
    word ^= zero_shift(target, levels) * EACH_BYTE
    return widened(word) if widens(target, levels) else [word]


class DotAccumulator:
    """In each lane, the i32 at `start`, if any, plus products of weights and signed inputs."""

    def __init__(self, code: Code, start: Pointer | None, levels: int) -> None:
        self._code = code
        self._start = start
        self._levels = levels
        self._total: Value | None = None
        self._pairs: Value | None = None  # sums in 16 bits
        self._count = 0

    def _so_far(self) -> Value:
        """The start is loaded late, as it takes a register."""
        if self._total is not None:
            return self._total
        first = self._code.constant(0, "i32") if self._start is None else self._start.load()
        return first.spread(self._code.lanes)

    def add(self, weights: Value, inputs: Value) -> None:
        code, kind = self._code, self._code.target.dot
        if kind is DotInstruction.PAIRS and not widens(code.target, self._levels):
            return self._add_pairs(weights, inputs)
        total = self._so_far()
        if kind is DotInstruction.PAIRS:
            total = _in_order(total + _pair_sums(weights.view("i16"), inputs.view("i16")))
        elif kind is DotInstruction.VNNI:
            # LLVM upgrades this older signature, in which the bytes come as words.
            name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
            total = _in_order(code.call(name, [total, weights, inputs], total))
        elif kind is DotInstruction.SDOT:
            operands = [total, weights.view("i8"), inputs.view("i8")]
            total = code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", operands, total)
        else:
            w, x = weights.view("i16"), inputs.view("i16")
            for products in ((w & 255) * (x << 8).signed_shift(8), (w >> 8) * x.signed_shift(8)):
                both = products.view("i32")
                total += (both << 16).signed_shift(16) + both.signed_shift(16)
        self._total = total

    def _add_pairs(self, weights: Value, inputs: Value) -> None:
        operands = [weights.view("i8"), inputs.view("i8")]
        pairs = self._code.call("llvm.x86.avx2.pmadd.ub.sw", operands, inputs.view("i16"))
        self._pairs = _in_order(pairs if self._pairs is None else self._pairs + pairs)
        self._count += 1
        if self._count % (32767 // (2 * (self._levels - 1) * LARGEST_INPUT)) == 0:
            self.total()

    def total(self) -> Value:
        if self._pairs is not None:
            self._total = self._so_far() + _pair_sums(self._pairs, self._pairs.like(1))
            self._pairs = None
        return self._so_far()


def _pair_sums(a: Value, b: Value) -> Value:
    return a.code.call("llvm.x86.avx2.pmadd.wd", [a, b], a.view("i32"))


def _in_order(x: Value) -> Value:
    """Left free, LLVM finishes one sum before it starts the next, and spills what they share."""
    return x.code.emit(f'call {x.type} asm sideeffect "", "=v,0"({x})', x.element, x.lanes)


def look_up(words: Value, table: Sequence[int]) -> Value:
    """Each byte, which is below 16, replaced by that entry of the table."""
    code, indices = words.code, words.view("i8")
    entries = code.vector([code.constant(entry, "i8") for entry in table])
    if words.lanes != code.lanes or code.target.dot is DotInstruction.PLAIN:
        found = code.vector([entries[indices[lane]] for lane in range(indices.lanes)])
    else:
        name = {
            16: "llvm.aarch64.neon.tbl1.v16i8",
            32: "llvm.x86.avx2.pshuf.b",
            64: "llvm.x86.avx512.pshuf.b.512",
        }[indices.lanes]
        repeated = entries.shuffle(lane % 16 for lane in range(indices.lanes))
        found = code.call(name, [repeated, indices], indices)
    return found.view("i32")
