"""From source to machine code, through NVRTC and the kernel cache. It needs no device."""

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ggpy.codegen.cache import cached
from ggpy.errors import BackendError
from ggpy_cuda.launch import Code

INSTALL = 'in the checkout, pip install ".[cuda13]", or ".[cuda12]" for an older driver'


def nvrtc() -> Any:
    try:
        from cupy_backends.cuda.libs import nvrtc as library

        library.getVersion()
    except Exception as error:  # CuPy raises several kinds for a library that it cannot find
        reason = str(error).strip().splitlines()[0]
        raise BackendError(f"cuda: CuPy and NVRTC are needed ({reason}); {INSTALL}") from None
    return library


def check_supported(architecture: int) -> None:
    """NVRTC 13 starts at compute capability 7.5, and each release ends at the GPUs of its day."""
    library = nvrtc()
    supported = library.getSupportedArchs()
    if architecture not in supported:
        extra = "cuda12" if architecture < min(supported) else "cuda13"
        raise BackendError(
            f"cuda: NVRTC {'.'.join(map(str, library.getVersion()))} does not compile for compute "
            f'capability {architecture / 10}; in the checkout, pip install --upgrade ".[{extra}]"'
        )


def compile_all(codes: Collection[Code], architecture: int) -> list[bytes]:
    """The machine code of each kernel. NVRTC lets go of the GIL, so they compile side by side."""
    library = nvrtc()
    suffix = "a" if architecture == 90 else ""  # with the instructions that later cards lack
    options = ["-std=c++17", f"-arch=sm_{architecture}{suffix}"]

    def build(code: Code) -> bytes:
        program = library.createProgram(code.source, f"{code.name}.cu", [], [])
        try:
            library.compileProgram(program, options)
            return library.getCUBIN(program)
        except library.NVRTCError:
            log = library.getProgramLog(program)
            raise BackendError(f"cuda: the kernel {code.name} did not compile: {log}") from None
        finally:
            library.destroyProgram(program)

    def obtain(code: Code) -> bytes:
        key = f"{library.getVersion()} {options} {code.source}"
        return cached("cuda", code.name, key, lambda: build(code))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(obtain, codes))
