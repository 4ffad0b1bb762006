"""The instruction sets, with the tile shapes that fill each one's registers."""

import ctypes
import enum
import functools
import sys
from typing import NamedTuple

from ggpy.errors import BackendError


class DotInstruction(enum.Enum):
    """How four products of bytes are added to a 32-bit lane."""

    VNNI = "vpdpbusd"
    PAIRS = "pmaddubsw"
    SDOT = "sdot"
    SMMLA = "smmla, and sdot for a single row"
    PLAIN = "plain arithmetic"


class Tile(NamedTuple):
    """The sums that a matmul keeps in registers: so many vectors of columns, in so many rows."""

    vectors: int
    rows: int


class Target(NamedTuple):
    name: str
    architecture: str  # as in LLVM's triples; empty for any
    features: str  # LLVM's names, with spaces between
    lanes: int
    dot: DotInstruction
    float_tile: Tile
    integer_tile: Tile
    has_amx: bool = False

    @property
    def widest_tile(self) -> int:
        """In columns."""
        return self.lanes * max(self.float_tile.vectors, self.integer_tile.vectors)


_AVX2 = "avx2 fma f16c bmi bmi2"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
_AMX = f"{_AVX512} avx512vnni avx512bf16 amx-tile amx-bf16"
_ARM = "neon dotprod"

TARGETS = {
    target.name: target
    for target in (
        Target(
            "amx", "x86_64", _AMX, 16, DotInstruction.VNNI, Tile(4, 6), Tile(2, 6), has_amx=True
        ),
        Target(
            "avx512",
            "x86_64",
            f"{_AVX512} avx512vnni",
            16,
            DotInstruction.VNNI,
            Tile(4, 6),
            Tile(4, 3),
        ),
        Target("avx512bw", "x86_64", _AVX512, 16, DotInstruction.PAIRS, Tile(4, 6), Tile(2, 4)),
        Target(
            "avxvnni", "x86_64", f"{_AVX2} avxvnni", 8, DotInstruction.VNNI, Tile(2, 6), Tile(2, 4)
        ),
        Target("avx2", "x86_64", _AVX2, 8, DotInstruction.PAIRS, Tile(2, 6), Tile(2, 4)),
        Target("i8mm", "aarch64", f"{_ARM} i8mm", 4, DotInstruction.SMMLA, Tile(4, 6), Tile(2, 4)),
        Target("neon", "aarch64", _ARM, 4, DotInstruction.SDOT, Tile(4, 6), Tile(2, 6)),
        Target("portable", "", "", 4, DotInstruction.PLAIN, Tile(2, 4), Tile(1, 4)),
    )
}
"""Best first."""

_ARM_BITS = {"neon": (16, 1), "dotprod": (16, 20), "i8mm": (26, 13)}
"""Which word of Linux's tells of each, AT_HWCAP or AT_HWCAP2, and which bit."""


def sysctl(name: bytes) -> int:
    """A number that macOS gives about the machine, or 0 if it does not know the name."""
    count, size = ctypes.c_int(0), ctypes.c_size_t(4)
    ask = ctypes.CDLL(None).sysctlbyname
    ask(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return count.value


@functools.cache
def _may_use_amx() -> bool:
    """Asks Linux, by `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`, for all our threads.

    It refuses before version 5.16, in some sandboxes, and if a signal stack is too small for tiles.
    """
    request = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*request) == 0


@functools.cache
def _host() -> tuple[str, frozenset[str]]:
    """This CPU's architecture and features."""
    import llvmlite.binding as llvm

    architecture, _, system = llvm.get_process_triple().partition("-")
    if architecture == "arm64" and system.startswith("apple"):  # LLVM lists none there
        newer = ["i8mm"] if sysctl(b"hw.optional.arm.FEAT_I8MM") else []
        return "aarch64", frozenset([*_ARM.split(), *newer])
    if architecture == "aarch64" and sys.platform == "linux":  # LLVM does not look for dotprod
        ask = ctypes.CDLL(None).getauxval
        found = (x for x, (word, bit) in _ARM_BITS.items() if ask(ctypes.c_ulong(word)) >> bit & 1)
        return architecture, frozenset(found)
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        features = {}
    return architecture, frozenset(name for name, present in features.items() if present)


def host_architecture() -> str:
    return _host()[0]


def lacking(target: Target) -> list[str]:
    """What this CPU would need to run the target's code."""
    architecture, features = _host()
    if target.architecture not in ("", architecture):
        return [target.architecture]
    missing = [name for name in target.features.split() if name not in features]
    if not missing and "amx-tile" in target.features and not _may_use_amx():
        return ["the system's permission to use AMX"]
    return missing


def choose_target(wanted: str | Target | None) -> Target:
    if wanted is None:
        return next(target for target in TARGETS.values() if not lacking(target))
    target = wanted if isinstance(wanted, Target) else TARGETS.get(wanted)
    if target is None:
        raise BackendError(f"cpu: unknown target {wanted!r}; known: {', '.join(TARGETS)}")
    if missing := lacking(target):
        raise BackendError(f"cpu: {target.name} needs {', '.join(missing)}, which this CPU lacks")
    return target
