"""The "cpu" backend: generated SIMD kernels, and threads that replay them without Python."""

from ggpy_cpu.backend import CpuBackend
from ggpy_cpu.own_kernels import numba_kernel

__all__ = ["CpuBackend", "numba_kernel"]
