"""Repacks quantised consts into the panels that kernels read, many in one job."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ggpy import Tensor
from ggpy.graph.const import Const
from ggpy.graph.dtypes import QUANTISED
from ggpy.rounding import round_up
from ggpy.runtime.backend import Backend, Buffer
from ggpy.system.mapped import release_pages
from ggpy_cpu.kernels.packed import repack
from ggpy_cpu.ops.copies import copy_call
from ggpy_cpu.runtime.compiler import native
from ggpy_cpu.runtime.launch import Call, Launch
from ggpy_cpu.runtime.memory import HUGE_PAGE, Slabs
from ggpy_cpu.runtime.replay import address
from ggpy_cpu.target import Target

BAND_BYTES = 16 << 20
"""So much is repacked at a time, which is all of a mapped file that need be in memory."""
_ZERO = np.zeros(1, np.uint8)


class _Band(NamedTuple):
    """Whole panels of one const, as rows of bytes, and the address that they go to."""

    dtype: str
    rows: np.ndarray
    place: int


def is_repacked(const: Tensor) -> bool:
    return const.dtype in QUANTISED and const.size > 0


class Weights:
    """`run` runs a launch at once, on all cores."""

    def __init__(
        self, target: Target, allocate: Callable[[int], Buffer], run: Callable[[Launch], None]
    ) -> None:
        self._target = target
        self._slabs = Slabs(allocate)
        self._run = run
        self._ready: dict[Const, Buffer] = {}  # for `store`, which is asked one const at a time

    def store(self, const: Const) -> Buffer:
        return self._ready.get(const) or self._repacked([const])[const]

    def store_together(self, tensors: Iterable[Tensor], backend: Backend) -> None:
        """Give each that is a new quantised const its buffer. Callers hold the backend's lock."""
        consts = (x for x in dict.fromkeys(tensors) if isinstance(x, Const) and is_repacked(x))
        for group in _grouped([x for x in consts if not x.has_buffer(backend)]):
            try:
                self._ready = self._repacked(group, backend.favours_start)
                for const in group:
                    const.buffer(backend)
            finally:
                self._ready = {}

    def _repacked(self, consts: Sequence[Const], in_a_hurry: bool = False) -> dict[Const, Buffer]:
        buffers = {x: self._slabs.take(self._packed_bytes(x), in_a_hurry) for x in consts}
        bands = [band for x, buffer in buffers.items() for band in self._bands(x, address(buffer))]
        # Only a const that is alone has several bands.
        for together in [bands] if len(consts) > 1 else [[band] for band in bands]:
            self._run(Launch([self._touches(together), self._calls(together)]))
            for band in together if len(consts) == 1 else ():
                release_pages(band.rows)
        return buffers

    def _packed_bytes(self, const: Const) -> int:
        rows = const.size // const.shape[-1]
        return const.nbytes // rows * round_up(rows, self._target.lanes)

    def _bands(self, const: Const, destination: int) -> Iterator[_Band]:
        rows = const.bytes.reshape(const.size // const.shape[-1], -1)
        height = round_up(-(-BAND_BYTES // rows.shape[1]), self._target.lanes)
        for first in range(0, len(rows), height):
            place = destination + first * rows.shape[1]
            yield _Band(const.dtype, rows[first : first + height], place)

    def _touches(self, bands: Sequence[_Band]) -> list[Call]:
        """A first write to each huge page. Threads that met on one would each clear a copy."""
        places: dict[int, int] = {}
        for _, rows, start in bands:
            for page in range(start // HUGE_PAGE, (start + rows.nbytes - 1) // HUGE_PAGE + 1):
                places.setdefault(page, max(start, page * HUGE_PAGE))
        zero = _ZERO.ctypes.data
        return [copy_call(self._target, zero, place, 1) for place in places.values()]

    def _calls(self, bands: Sequence[_Band]) -> list[Call]:
        kernels = {x: native(self._target, repack, x) for x in {band.dtype for band in bands}}
        calls = []
        for dtype, rows, place in bands:
            fields = {"source": rows.ctypes.data, "destination": place, "rows": len(rows)}
            fields["blocks"] = rows.shape[1] // QUANTISED[dtype].nbytes
            panels = -(-len(rows) // self._target.lanes)
            calls.append(Call(kernels[dtype], fields, panels, rows.nbytes))
        return calls


def _grouped(consts: Iterable[Const]) -> Iterator[list[Const]]:
    """Groups of up to a band's bytes. A larger const is alone."""
    group: list[Const] = []
    nbytes = 0
    for const in consts:
        if group and nbytes + const.nbytes > BAND_BYTES:
            yield group
            group, nbytes = [], 0
        group.append(const)
        nbytes += const.nbytes
    if group:
        yield group
