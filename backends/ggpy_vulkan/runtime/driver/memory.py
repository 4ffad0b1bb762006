"""Device memory: a few large blocks, from which buffers are cut."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import vulkan as vk
from vulkan import ffi

from ggpy.rounding import round_up
from ggpy.runtime.arena import Arena
from ggpy_vulkan.runtime.driver.adapter import BUDGET, Adapter, MemoryType
from ggpy_vulkan.runtime.driver.instance import chained, check

ALIGNMENT = 256
BLOCK_BYTES = 256 << 20
WHOLE_SIZE = 2**64 - 1
MAPPED_BLOCK_BYTES = 4 << 20
_USAGE = (
    vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)


class Block:
    """One allocation, and one buffer over all of it."""

    def __init__(self, device: Any, nbytes: int, types: Sequence[MemoryType]) -> None:
        self._device, self.nbytes = device, nbytes
        self.mapped: np.ndarray | None = None
        self.buffer = vk.vkCreateBuffer(
            device, vk.VkBufferCreateInfo(size=nbytes, usage=_USAGE), None
        )
        needs = vk.vkGetBufferMemoryRequirements(device, self.buffer)
        allowed = [each for each in types if needs.memoryTypeBits >> each.index & 1]
        flags = vk.VkMemoryAllocateFlagsInfo(flags=vk.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        try:
            if not allowed:
                raise vk.VkErrorOutOfDeviceMemory
            self.type, size = allowed[0], needs.size
            request = vk.VkMemoryAllocateInfo(allocationSize=size, memoryTypeIndex=self.type.index)
            self.memory = vk.vkAllocateMemory(device, chained(request, flags), None)
        except vk.VkError:
            vk.vkDestroyBuffer(device, self.buffer, None)
            raise
        vk.vkBindBufferMemory(device, self.buffer, self.memory, 0)
        query = vk.VkBufferDeviceAddressInfo(buffer=self.buffer)
        # The binding's wrapper of this call does not return the address.
        self.address: int = vk.lib.vkGetBufferDeviceAddress(device, ffi.addressof(query))

    def map(self) -> np.ndarray:
        pointer = ffi.new("void**")
        check(vk.lib.vkMapMemory(self._device, self.memory, 0, WHOLE_SIZE, 0, pointer))
        self.mapped = np.frombuffer(ffi.buffer(pointer[0], self.nbytes), np.uint8)
        return self.mapped

    def destroy(self) -> None:
        vk.vkDestroyBuffer(self._device, self.buffer, None)
        vk.vkFreeMemory(self._device, self.memory, None)


class Allocation:
    """A range of a block, which goes back to the heap when this is dropped."""

    def __init__(self, block: Block, start: int, nbytes: int) -> None:
        self.block, self.start, self.nbytes = block, start, nbytes
        self.address = block.address + start
        self.f16_scale = 1.0  # of the const that it holds


class Heap:
    """Devices allow only some thousands of allocations, so all but large ranges share blocks."""

    def __init__(self, device: Any, adapter: Adapter) -> None:
        self._device, self._adapter = device, adapter
        self._block_bytes = min(BLOCK_BYTES, round_up(adapter.heap_bytes // 32, ALIGNMENT))
        self._arenas: dict[Block, Arena] = {}
        self.reserved_bytes = self.used_bytes = 0
        self._mapped: Block | None = None  # just one, as many devices have little such memory
        if adapter.mapped_memory:
            with contextlib.suppress(vk.VkErrorMemoryMapFailed):
                self._mapped = self._new_block(MAPPED_BLOCK_BYTES, adapter.mapped_memory)
                if self._mapped:
                    self._mapped.map()

    def take(self, nbytes: int, mapped: bool = False) -> Allocation | None:
        """With `mapped`, the range is one that the host can write, while there is room."""
        nbytes, types = round_up(max(nbytes, 1), ALIGNMENT), self._adapter.device_memory
        roomy = (
            block
            for block, arena in self._arenas.items()  # the mapped block is the first
            if mapped or block is not self._mapped
            if any(stop - start >= nbytes for start, stop in arena.holes)
        )
        block = next(roomy, None)
        if block is None and nbytes <= self._block_bytes // 8:
            block = self._new_block(self._block_bytes, types)
        if (block := block or self._new_block(nbytes, types)) is None:
            return None
        self.used_bytes += nbytes
        return Allocation(block, self._arenas[block].take(nbytes), nbytes)

    def give_back(self, block: Block, start: int, nbytes: int) -> None:
        """The device must be idle. One empty block is kept, for the next plan."""
        self._arenas[block].give_back(start, nbytes)
        self.used_bytes -= nbytes
        if self._empty(block):
            spare = any(self._empty(other) for other in self._arenas if other is not block)
            if spare or block.nbytes != self._block_bytes:
                del self._arenas[block]
                self.reserved_bytes -= block.nbytes
                block.destroy()

    def free_bytes(self) -> int:
        adapter = self._adapter
        unreserved = adapter.heap_bytes - self.reserved_bytes
        if BUDGET in adapter.extensions:
            budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
            head = chained(vk.VkPhysicalDeviceMemoryProperties2(), budget)
            vk.lib.vkGetPhysicalDeviceMemoryProperties2(adapter.handle, ffi.addressof(head))
            heap = adapter.device_memory[0].heap
            unreserved = min(unreserved, max(budget.heapBudget[heap] - budget.heapUsage[heap], 0))
        return unreserved + self.reserved_bytes - self.used_bytes

    def _empty(self, block: Block) -> bool:
        return block is not self._mapped and self._arenas[block].holes == [(0, block.nbytes)]

    def _new_block(self, nbytes: int, types: Sequence[MemoryType]) -> Block | None:
        adapter = self._adapter
        if nbytes > min(adapter.max_allocation_bytes, adapter.heap_bytes - self.reserved_bytes):
            return None
        try:
            block = Block(self._device, nbytes, types)
        except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory):
            return None
        arena = self._arenas[block] = Arena(ALIGNMENT)
        arena.give_back(arena.take(nbytes), nbytes)
        self.reserved_bytes += nbytes
        return block
