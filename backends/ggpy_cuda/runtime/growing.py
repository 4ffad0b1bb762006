"""Memory that grows in place: a range of virtual addresses, with pages mapped as needed."""

import collections
import weakref
from typing import Any

from ggpy.rounding import round_up
from ggpy_cuda.runtime.device import Device
from ggpy_cuda.runtime.driver import bindings, checked


class Reservation:
    """`mapped` has the size of each mapping, in order from `ptr`."""

    def __init__(self, ptr: int) -> None:
        self.ptr = ptr
        self.mapped: list[int] = []


class VirtualMemory:
    """`page_bytes` is 0 where the device lacks it. Callers hold `lock`."""

    def __init__(self, device: Device, index: int, lock: Any) -> None:
        cuda = bindings()
        self._device, self._lock = device, lock
        self._dropped: collections.deque[tuple[int, int, list[int]]] = collections.deque()
        self._kind, self._access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
        self._kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._kind.location, self._access.location):
            location.type, location.id = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
        least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        with device:
            status, page_bytes = cuda.cuMemGetAllocationGranularity(self._kind, least)
        self.page_bytes: int = 0 if status else page_bytes

    def reserve(self, most: int) -> Reservation | None:
        nbytes = round_up(most, self.page_bytes)
        with self._device:
            status, ptr = bindings().cuMemAddressReserve(nbytes, 0, 0, 0)
        if status:
            return None
        reservation = Reservation(int(ptr))
        finalizer = weakref.finalize(
            reservation, self._drop, (int(ptr), nbytes, reservation.mapped)
        )
        finalizer.atexit = False
        return reservation

    def map(self, reservation: Reservation, nbytes: int) -> bool:
        """Back its first bytes with zeroed memory. False if the device has too little."""
        cuda, done = bindings(), sum(reservation.mapped)
        start, more = reservation.ptr + done, round_up(nbytes, self.page_bytes) - done
        if more <= 0:
            return True
        self.release_dropped()
        with self._device:
            status, pages = cuda.cuMemCreate(more, self._kind, 0)
            if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                return False
            checked("allocating", status)
            try:
                checked("mapping memory", *cuda.cuMemMap(start, more, 0, pages, 0))
            finally:
                cuda.cuMemRelease(pages)  # the mapping keeps them
            reservation.mapped.append(more)
            checked("mapping memory", *cuda.cuMemSetAccess(start, more, [self._access], 1))
            checked("zeroing", *cuda.cuMemsetD8Async(start, 0, more, self._device.stream.ptr))
        return True

    def _drop(self, dropped: tuple[int, int, list[int]]) -> None:
        """The collector may call this at any time. If now is bad, the next allocation releases."""
        self._dropped.append(dropped)
        if not self._device.is_in_a_fork and self._lock.acquire(blocking=False):
            try:
                if not self._device.is_capturing:
                    self.release_dropped()
            finally:
                self._lock.release()

    def release_dropped(self) -> None:
        while self._dropped:
            ptr, nbytes, mapped = self._dropped.popleft()
            with self._device:
                cuda, start = bindings(), ptr
                cuda.cuStreamSynchronize(self._device.stream.ptr)  # unmapping waits for no work
                for size in mapped:
                    cuda.cuMemUnmap(start, size)
                    start += size
                cuda.cuMemAddressFree(ptr, nbytes)
