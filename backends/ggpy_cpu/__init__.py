"""The "cpu" backend: generated SIMD kernels, and threads that replay them without Python.

Imports point one way: `backend`, `registry`, `ops`, `runtime`, `kernels`, `target`.
"""

from ggpy_cpu.backend import CpuBackend
from ggpy_cpu.ops.user_kernels import numba_kernel

__all__ = ["CpuBackend", "numba_kernel"]
