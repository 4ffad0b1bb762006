"""The "cuda" backend: kernels generated for NVRTC, and replayed as one CUDA graph through CuPy."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ggpy_cuda.backend import CudaBackend

__all__ = ["CudaBackend"]


def may_have_device() -> bool:
    from ggpy_cuda.runtime.driver import is_installed

    return is_installed()


def __getattr__(name: str) -> Any:
    """The backend is imported on first use, so that asking `may_have_device` costs nothing."""
    if name != "CudaBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ggpy_cuda.backend import CudaBackend

    return CudaBackend
