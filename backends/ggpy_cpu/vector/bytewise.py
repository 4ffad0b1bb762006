"""Products and look-ups of the four bytes in each 32-bit lane, in each instruction set."""

from collections.abc import Sequence

from ggpy.codegen.quants import EACH_BYTE
from ggpy_cpu.target import Bytes, Target
from ggpy_cpu.vector.code import Code, Pointer
from ggpy_cpu.vector.values import Value

LARGEST_INPUT = 127


def zero_shift(target: Target, levels: int) -> int:
    """What `digits` takes from each weight, where the instruction wants signed bytes."""
    return 128 if levels > 128 and target.bytes is Bytes.SDOT else 0


def digit_count(target: Target, levels: int) -> int:
    """A pair of whole bytes' products would saturate 16 bits, so those go as two nibbles."""
    return 2 if levels > 128 and target.bytes is Bytes.PAIRS else 1


def digits(word: Value, levels: int) -> list[Value]:
    """Unsigned weights below `levels`, in the form that `ByteSum` takes."""
    target = word.code.target
    if digit_count(target, levels) == 2:
        return [word & 15 * EACH_BYTE, (word >> 4) & 15 * EACH_BYTE]
    return [word ^ zero_shift(target, levels) * EACH_BYTE]


class ByteSum:
    """In each lane, the i32 at `start`, if any, plus products of weights and signed inputs."""

    def __init__(self, code: Code, start: Pointer | None, levels: int) -> None:
        self._code = code
        self._start = start
        self._total: Value | None = None
        self._pairs: list[Value] = []  # sums in 16 bits, one for each digit
        self._count = 0
        largest = 15 if digit_count(code.target, levels) == 2 else levels - 1
        self._room = 32767 // (2 * largest * LARGEST_INPUT)

    def _so_far(self) -> Value:
        """The start is loaded late, as it takes a register."""
        if self._total is not None:
            return self._total
        first = self._code.constant(0, "i32") if self._start is None else self._start.load()
        return first.spread(self._code.lanes)

    def add(self, digits: Sequence[Value], inputs: Value) -> None:
        code, kind = self._code, self._code.target.bytes
        if kind is Bytes.PAIRS:
            return self._add_pairs(digits, inputs)
        (weights,), total = digits, self._so_far()
        if kind is Bytes.VNNI:
            # LLVM upgrades this older signature, in which the bytes come as words.
            name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
            total = _in_order(code.call(name, [total, weights, inputs], total))
        elif kind is Bytes.SDOT:
            operands = [total, weights.view("i8"), inputs.view("i8")]
            total = code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", operands, total)
        else:
            w, x = weights.view("i16"), inputs.view("i16")
            for products in ((w & 255) * (x << 8).signed_shift(8), (w >> 8) * x.signed_shift(8)):
                both = products.view("i32")
                total += (both << 16).signed_shift(16) + both.signed_shift(16)
        self._total = total

    def _add_pairs(self, digits: Sequence[Value], inputs: Value) -> None:
        earlier, self._pairs = self._pairs, []
        for at, digit in enumerate(digits):
            operands = [digit.view("i8"), inputs.view("i8")]
            pairs = self._code.call("llvm.x86.avx2.pmadd.ub.sw", operands, inputs.view("i16"))
            self._pairs.append(_in_order(earlier[at] + pairs if earlier else pairs))
        self._count += 1
        if self._count % self._room == 0:
            self._widen()

    def _widen(self) -> None:
        for at, pairs in enumerate(self._pairs):
            total, operands = self._so_far(), [pairs, pairs.like(16**at)]
            self._total = total + self._code.call("llvm.x86.avx2.pmadd.wd", operands, total)
        self._pairs = []

    def total(self) -> Value:
        self._widen()
        return self._so_far()


def _in_order(x: Value) -> Value:
    """Left free, LLVM finishes one sum before it starts the next, and spills what they share."""
    return x.code.emit(f'call {x.type} asm sideeffect "", "=v,0"({x})', x.element, x.lanes)


def look_up(words: Value, table: Sequence[int]) -> Value:
    """Each byte, which is below 16, replaced by that entry of the table."""
    code, indices = words.code, words.view("i8")
    entries = code.vector([code.constant(entry, "i8") for entry in table])
    if words.lanes != code.lanes or code.target.bytes is Bytes.PLAIN:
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
