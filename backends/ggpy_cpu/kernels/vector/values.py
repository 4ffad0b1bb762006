"""Scalars and vectors whose operators emit instructions."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

Code: TypeAlias = Any
"""The `code.Code` that emits a value. It is built from values, so this module comes first."""

Number: TypeAlias = "Value | float"

FLOATS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}


def bits_of(element: str) -> int:
    return FLOATS.get(element) or int(element[1:])


def type_of(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def _operator(
    integer: str, real: str = "", swapped: bool = False, result: str = ""
) -> Callable[["Value", Number], "Value"]:
    def apply(self: "Value", other: Number) -> "Value":
        a, b = self.paired(other)
        if swapped:
            a, b = b, a
        instruction = real if a.real else integer
        return a.code.emit(f"{instruction} {a}, {b.name}", result or a.element, a.lanes)

    return apply


class Value:
    """Scalars and Python numbers spread over a vector's lanes when they meet one.

    Integers compare as signed, but `>>`, `//` and `%` take them as unsigned.
    """

    __slots__ = ("code", "element", "lanes", "name")

    def __init__(self, code: Code, name: str, element: str, lanes: int = 0) -> None:
        self.code = code
        self.name = name
        self.element = element  # LLVM's name for it
        self.lanes = lanes  # 0 for a scalar

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value is known only when its kernel runs")

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def real(self) -> bool:
        return self.element in FLOATS

    def like(self, other: Number) -> "Value":
        if isinstance(other, Value):
            return other.spread(self.lanes)
        return self.code.constant(other, self.element, self.lanes)

    def paired(self, other: Number) -> tuple["Value", "Value"]:
        b = self.like(other)
        return self.spread(b.lanes), b

    def spread(self, lanes: int) -> "Value":
        if self.lanes or not lanes:
            return self
        return self.code.vector([self]).shuffle([0] * lanes)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", swapped=True)
    __truediv__ = _operator("udiv", "fdiv")
    __rtruediv__ = _operator("udiv", "fdiv", swapped=True)
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    signed_shift = _operator("ashr")
    __lt__ = _operator("icmp slt", "fcmp olt", result="i1")
    __le__ = _operator("icmp sle", "fcmp ole", result="i1")
    __gt__ = _operator("icmp sgt", "fcmp ogt", result="i1")
    __ge__ = _operator("icmp sge", "fcmp oge", result="i1")
    equals = _operator("icmp eq", "fcmp oeq", result="i1")

    def __divmod__(self, other: Number) -> tuple["Value", "Value"]:
        return self // other, self % other

    def __neg__(self) -> "Value":
        return self.code.emit(f"fneg {self}", self.element, self.lanes) if self.real else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs") if self.real else (self < 0).select(-self, self)

    def __getitem__(self, lane: "Value | int") -> "Value":
        return self.code.emit(f"extractelement {self}, {self.code.index(lane)}", self.element)

    def select(self, chosen: Number, otherwise: Number) -> "Value":
        """One of the two, by this condition. Either may be a Python number, but not both."""
        if isinstance(chosen, Value):
            a, b = chosen.spread(self.lanes).paired(otherwise)
        else:
            assert isinstance(otherwise, Value)
            b, a = otherwise.spread(self.lanes).paired(chosen)
        return self.code.emit(f"select {self}, {a}, {b}", a.element, a.lanes)

    def at_least(self, other: Number) -> "Value":
        """NaN if this is, and this if the other is NaN."""
        return (self < other).select(other, self)

    def at_most(self, other: Number) -> "Value":
        return (self > other).select(other, self)

    def fma(self, factor: Number, addend: Number) -> "Value":
        a, b = self.paired(factor)
        return a.intrinsic("fmuladd", b, a.like(addend))

    def intrinsic(self, name: str, *others: "Value") -> "Value":
        """One of LLVM's functions whose result has this value's type."""
        return self.code.call(f"llvm.{name}.{self.suffix}", [self, *others], self)

    @property
    def suffix(self) -> str:
        """How this type is spelled in the name of an intrinsic."""
        element = f"f{bits_of(self.element)}" if self.real else self.element
        return f"v{self.lanes}{element}" if self.lanes else element

    def to(self, element: str, signed: bool = True) -> "Value":
        """The same number in another type. A float must fit, if that is an integer."""
        if element == self.element:
            return self
        widens = bits_of(element) > bits_of(self.element)
        signed = signed and self.element != "i1"
        if self.real:
            how = ("fpext" if widens else "fptrunc") if element in FLOATS else "fptosi"
        elif element in FLOATS:
            how = "sitofp" if signed else "uitofp"
        else:
            how = ("sext" if signed else "zext") if widens else "trunc"
        wanted = type_of(element, self.lanes)
        return self.code.emit(f"{how} {self} to {wanted}", element, self.lanes)

    def view(self, element: str) -> "Value":
        """The same bits as elements of another type."""
        count = max(self.lanes, 1) * bits_of(self.element) // bits_of(element)
        lanes = count if self.lanes or count > 1 else 0
        return self.code.emit(f"bitcast {self} to {type_of(element, lanes)}", element, lanes)

    def shuffle(self, picks: Iterable[int], other: "Value | None" = None) -> "Value":
        """The picked lanes, counting on into the other vector's."""
        listed = [f"i32 {pick}" for pick in picks]
        second = f"{self.type} poison" if other is None else other
        mask = f"<{len(listed)} x i32> <{', '.join(listed)}>"
        return self.code.emit(f"shufflevector {self}, {second}, {mask}", self.element, len(listed))

    def padded(self, lanes: int, filler: float = 0) -> "Value":
        if self.lanes == lanes:
            return self
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], self.like(filler))

    def any(self) -> "Value":
        if not self.lanes:
            return self
        return self.code.call(f"llvm.vector.reduce.or.{self.suffix}", [self], self[0])
