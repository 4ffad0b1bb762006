"""Products and look-ups of the four bytes in each 32-bit lane, in each instruction set."""

from collections.abc import Sequence

from ggpy_cpu.target import Bytes, Target
from ggpy_cpu.vector.values import Value

LARGEST_INPUT = 127


def takes_signed(target: Target, levels: int) -> bool:
    """Whether weights of so many levels must be given less 128, as signed bytes."""
    return levels > 128 and target.bytes in (Bytes.PAIRS, Bytes.SDOT)


class ByteSum:
    """In each lane, `start` plus the products of weights below `levels` with signed inputs."""

    def __init__(self, start: Value, levels: int) -> None:
        self._code = start.code
        self._total = start
        self._signed = takes_signed(start.code.target, levels)
        self._pairs: list[Value] = []
        # Pairs of products are summed in 16 bits for as long as they are sure to fit.
        self._room = 32767 // (2 * min(levels - 1, 128) * LARGEST_INPUT)

    def add(self, weights: Value, inputs: Value) -> None:
        code, total, kind = self._code, self._total, self._code.target.bytes
        if kind is Bytes.VNNI:
            # LLVM upgrades this older signature, in which the bytes come as words.
            name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
            self._total = code.call(name, [total, weights, inputs], total)
        elif kind is Bytes.SDOT:
            operands = [total, weights.view("i8"), inputs.view("i8")]
            self._total = code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", operands, total)
        elif kind is Bytes.PAIRS:
            self._add_pairs(weights.view("i8"), inputs.view("i8"))
        else:
            w, x = weights.view("i16"), inputs.view("i16")
            for products in ((w & 255) * (x << 8).signed_shift(8), (w >> 8) * x.signed_shift(8)):
                both = products.view("i32")
                self._total += (both << 16).signed_shift(16) + both.signed_shift(16)

    def _add_pairs(self, weights: Value, inputs: Value) -> None:
        code = self._code
        if self._signed:  # unsigned bytes this large would saturate, so the signs change sides
            inputs = code.call("llvm.x86.avx2.psign.b", [inputs, weights], inputs)
            weights = abs(weights)
        pairs = code.call("llvm.x86.avx2.pmadd.ub.sw", [weights, inputs], inputs.view("i16"))
        self._pairs.append(self._pairs[-1] + pairs if self._pairs else pairs)
        if len(self._pairs) == self._room:
            self._widen()

    def _widen(self) -> None:
        if self._pairs:
            operands = [self._pairs[-1], self._pairs[-1].like(1)]
            self._total += self._code.call("llvm.x86.avx2.pmadd.wd", operands, self._total)
            self._pairs = []

    def total(self) -> Value:
        self._widen()
        return self._total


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
