"""The process's one Vulkan instance, and what its layers report."""

import ctypes
import functools
import itertools
import logging
import os
from typing import Any

import vulkan as vk
from vulkan import ffi

from ggpy.errors import BackendError

NO_DRIVER = (
    "vulkan: no driver offers a device; install your GPU's driver "
    "(mesa-vulkan-drivers for AMD, Intel or software on Linux; MoltenVK on macOS)"
)
VERSION_1_2, VERSION_1_3 = vk.VK_MAKE_VERSION(1, 2, 0), vk.VK_MAKE_VERSION(1, 3, 0)
_DEBUG_UTILS, _PORTABILITY = "VK_EXT_debug_utils", "VK_KHR_portability_enumeration"

_log = logging.getLogger("ggpy.vulkan")
_owners: set[int] = set()  # the process that made the instance, if one has


def refuse_in_a_fork(name: str) -> None:
    """A child inherits a driver's memory but not its threads, and would wait for them for ever."""
    if _owners - {os.getpid()}:
        raise BackendError(
            f"{name}: a forked process cannot use the driver that its parent has loaded; "
            'start it with "spawn", or fork before any device is listed or used'
        )


def _skip_exit_handlers() -> None:
    """In a forked child. At `exit`, NVIDIA's driver frees what the child shares with its parent.
    Python has finished by then, so glibc can go straight to `_exit`, with the same status."""
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)


def check(result: int) -> None:
    """Raise as the binding's wrappers do, which are too slow for the calls made on every run."""
    if result:
        raise vk.exception_codes.get(result, vk.VkError)


def chained(*structures: Any) -> Any:
    """The first structure, with the others behind it. The caller keeps them all alive."""
    for structure, following in itertools.pairwise(structures):
        structure.pNext = ffi.addressof(following)
    return structures[0]


def extension_function(name: str) -> Any:
    return ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance(), name.encode()))


@functools.cache
def instance() -> Any:
    _owners.add(os.getpid())
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_skip_exit_handlers)
    offered = {each.extensionName for each in vk.vkEnumerateInstanceExtensionProperties(None)}
    layered = {"VK_INSTANCE_LAYERS", "VK_LOADER_LAYERS_ENABLE"} & os.environ.keys()
    extensions = sorted(offered & ({_PORTABILITY, _DEBUG_UTILS} if layered else {_PORTABILITY}))
    application = vk.VkApplicationInfo(pEngineName="ggpy", apiVersion=VERSION_1_3)
    request = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR * (_PORTABILITY in extensions),
        pApplicationInfo=application,
        ppEnabledExtensionNames=extensions,
    )
    try:
        handle = vk.vkCreateInstance(request, None)
    except vk.VkError:
        raise BackendError(NO_DRIVER) from None
    if _DEBUG_UTILS in extensions:
        create = vk.vkGetInstanceProcAddr(handle, "vkCreateDebugUtilsMessengerEXT")
        create(handle, _messenger(), None)
    return handle


@functools.cache
def _messenger() -> Any:
    """It is cached because the layers call into it for as long as the process lives."""

    def report(severity: int, kind: int, data: Any, user: Any) -> int:
        _log.error("%s", ffi.string(data.pMessage).decode(errors="replace"))
        return 0

    return vk.VkDebugUtilsMessengerCreateInfoEXT(
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        pfnUserCallback=report,
    )
