"""The "vulkan" backend: generated GLSL compute shaders, replayed as one command buffer."""

from ggpy_vulkan.backend import VulkanBackend

__all__ = ["VulkanBackend"]
