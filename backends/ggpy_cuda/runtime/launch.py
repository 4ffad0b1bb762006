"""Launch records, which ops produce and the recorder enqueues. They need no device."""

from dataclasses import dataclass
from typing import NamedTuple

from ggpy import Tensor

THREADS = 256
SM_REGISTERS = 65536
STATIC_SHARED_BYTES = 8 << 10
"""The static shared memory that a kernel's reductions may take in each block."""
RESERVED_BYTES = 1 << 10
"""The shared memory that the driver takes for each block."""


@dataclass(frozen=True)
class Gpu:
    """The properties of a GPU that generated code depends on."""

    architecture: int  # 90 for compute capability 9.0
    sm_count: int
    shared_bytes: int  # the most that a block may have
    wgmma: bool = False  # whether it has Hopper's wgmma and TMA
    tile_flops: tuple[tuple[str, float], ...] = ()  # what `ggpy tune` measured, by shape
    weights_fit_f16: bool = True  # false for a span with a `BeyondF16` const

    @property
    def has_pdl(self) -> bool:
        """Whether it has programmatic dependent launch (PDL), which lets kernels overlap."""
        return self.architecture >= 90


class Code(NamedTuple):
    """A kernel's source, and the block that it runs in."""

    name: str
    source: str
    threads: int = THREADS
    shared_bytes: int = 0
    pdl: bool = True
    """Whether it is launched with PDL. Such blocks are packed onto the first SMs that become free,
    which is slow for a few small blocks that run long."""
    half_sm: bool = False
    """Whether it is sized to take half of an SM, beside the previous or the next kernel."""


class Scratch(NamedTuple):
    """Memory that lasts for one span. All of a span's launches get the same."""

    nbytes: int


class Launch(NamedTuple):
    """A tensor arrives as a pointer to its first element, and every number as 64 bits."""

    code: Code
    blocks: tuple[int, int]
    arguments: tuple[Tensor | Scratch | int, ...]
    reads_once: bool = False  # whether its weights should be evicted from L2 first
    ids: Tensor | None = None
    """Those that choose its experts. Such a kernel starts the next only once they are written. It
    has one more argument: whether it follows another such kernel with the same ids."""
    results: tuple[Tensor, ...] = ()
    """Those that it writes whole, sector by sector, and never reads. They may lie on the host."""
