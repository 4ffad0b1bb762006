"""The "vulkan" backend: generated GLSL compute shaders, replayed from recorded command buffers."""

import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ggpy_vulkan.backend import VulkanBackend

__all__ = ["VulkanBackend"]

# How the names in /dev begin: those of Mesa, NVIDIA and Jetson, WSL, and the vendors of ARM boards.
_GPU_FILES = ("dri", "nvidia", "nvgpu", "nvhost", "nvmap", "dxg", "kgsl", "mali", "pvr", "galcore")


def may_have_device() -> bool:
    """Without a GPU's device file, Linux can offer only software, which is never the default."""
    try:
        return sys.platform != "linux" or any(x.startswith(_GPU_FILES) for x in os.listdir("/dev"))
    except OSError:
        return True


def __getattr__(name: str) -> Any:
    """The backend is imported on first use, so that asking `may_have_device` costs nothing."""
    if name != "VulkanBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ggpy_vulkan.backend import VulkanBackend

    return VulkanBackend
