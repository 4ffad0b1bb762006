"""Compiles kernels to cubins with NVRTC, through the kernel cache. It needs no device."""

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ggpy.codegen.cache import cached
from ggpy.errors import BackendError
from ggpy_cuda.runtime.driver import missing
from ggpy_cuda.runtime.launch import Code


def nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc as library

        library.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise missing("NVRTC, with cuda-bindings,", error) from None
    return library


def _checked(status: Any, result: Any = None) -> Any:
    if status:
        raise BackendError(f"cuda: NVRTC failed with {status.name}")
    return result


def check_supported(architecture: int) -> None:
    """NVRTC 13 starts at compute capability 7.5, and each release ends at the GPUs of its day."""
    library = nvrtc()
    supported = _checked(*library.nvrtcGetSupportedArchs())
    if architecture not in supported:
        _, major, minor = library.nvrtcVersion()
        extra = "cuda12" if architecture < min(supported) else "cuda13"
        raise BackendError(
            f"cuda: NVRTC {major}.{minor} does not compile for compute "
            f'capability {architecture / 10}; in the checkout, pip install --upgrade ".[{extra}]"'
        )


def compile_all(codes: Collection[Code], architecture: int) -> list[bytes]:
    """The cubin of each kernel. NVRTC releases the GIL, so they compile in parallel."""
    library = nvrtc()
    suffix = "a" if architecture == 90 else ""  # sm_90a has wgmma, which later GPUs lack
    options = [b"-std=c++17", b"-default-device", f"-arch=sm_{architecture}{suffix}".encode()]

    def fetch(program: Any, size_of: Any, get: Any) -> bytes:
        buffer = bytearray(_checked(*size_of(program)))
        _checked(*get(program, buffer))
        return bytes(buffer)

    def build(code: Code) -> bytes:
        source, name = code.source.encode(), f"{code.name}.cu".encode()
        program = _checked(*library.nvrtcCreateProgram(source, name, 0, [], []))
        try:
            if any(library.nvrtcCompileProgram(program, len(options), options)):
                log = fetch(program, library.nvrtcGetProgramLogSize, library.nvrtcGetProgramLog)
                reason = log[:-1].decode(errors="replace")
                raise BackendError(f"cuda: the kernel {code.name} did not compile: {reason}")
            return fetch(program, library.nvrtcGetCUBINSize, library.nvrtcGetCUBIN)
        finally:
            library.nvrtcDestroyProgram(program)

    def obtain(code: Code) -> bytes:
        key = f"{library.nvrtcVersion()[1:]} {options} {code.source}"
        return cached("cuda", code.name, key, lambda: build(code))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(obtain, codes))
