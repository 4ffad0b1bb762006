"""The "cpu" backend: generated SIMD kernels, and threads that replay them without Python."""

from ggpy_cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
