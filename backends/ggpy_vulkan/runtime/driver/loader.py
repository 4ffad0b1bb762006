"""Importing the binding, which opens the Vulkan loader only from the system's own folders."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from ggpy.errors import BackendError

NO_LOADER = (
    "vulkan: the Vulkan loader is missing; install your GPU's driver (with libvulkan1 on Debian "
    "and Ubuntu; on macOS, brew install molten-vk vulkan-loader)"
)


class _Opening:
    """The binding's `ffi`, which opens this library whatever name it is given."""

    def __init__(self, ffi: Any, library: Path) -> None:
        self._ffi, self._library = ffi, library

    def dlopen(self, name: str) -> Any:
        return self._ffi.dlopen(str(self._library))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ffi, name)


def load_binding() -> None:
    try:
        importlib.import_module("vulkan")
    except ImportError as error:
        raise BackendError(f'vulkan: {error}; in the checkout, pip install ".[vulkan]"') from None
    except OSError:
        prefixes = (os.environ.get("HOMEBREW_PREFIX"), "/opt/homebrew", "/usr/local")
        libraries = (Path(prefix, "lib", "libvulkan.dylib") for prefix in prefixes if prefix)
        if not any(map(_load_with, filter(Path.is_file, libraries))):
            raise BackendError(NO_LOADER) from None


def _load_with(library: Path) -> bool:
    declarations: Any = sys.modules["vulkan._vulkancache"]  # the failed import has left it
    ffi = declarations.ffi
    declarations.ffi = _Opening(ffi, library)
    try:
        binding: Any = importlib.import_module("vulkan")
    except OSError:  # it may be built for another CPU architecture
        return False
    finally:
        declarations.ffi = ffi
    binding.ffi = binding._vulkan.ffi = ffi
    return True
