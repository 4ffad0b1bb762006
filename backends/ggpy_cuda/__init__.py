"""The "cuda" backend: kernels generated for NVRTC, and replayed as one CUDA graph through CuPy."""

from ggpy_cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
