from dataclasses import replace

import pytest

import ggpy as gg
from ggpy_vulkan import VulkanBackend


@pytest.fixture(scope="session")
def vulkan(need):
    return gg.discovery.backend(need("vulkan"))


@pytest.fixture(scope="session")
def claiming(vulkan):
    """`claiming(most_blocks=3)` is the same device anew, with those limits in place of its own."""
    return lambda **limits: VulkanBackend("vulkan", replace(vulkan.adapter, **limits))
