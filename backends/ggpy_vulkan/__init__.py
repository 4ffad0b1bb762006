"""The "vulkan" backend: generated GLSL compute shaders, replayed from recorded command buffers."""

from ggpy_vulkan.backend import VulkanBackend

__all__ = ["VulkanBackend"]
