"""Compiles GLSL to SPIR-V with glslang, through the kernel cache. It needs no device."""

import ctypes
import functools
import importlib.util
import os
import shutil
import subprocess
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ggpy.codegen.cache import cached
from ggpy.errors import BackendError
from ggpy_vulkan.runtime.launch import Code, Gpu

NO_COMPILER = (
    "vulkan: a GLSL compiler is needed; install glslc (the package glslc on Debian, Ubuntu and "
    "Fedora, shaderc in Homebrew and conda-forge, or the Vulkan SDK), or, where slangpy has a "
    'wheel, pip install ".[vulkan]" in the checkout'
)
SPIRV_VERSION = (1, 5, 0)
_COMPUTE_STAGE = 6
_Receiver = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
_library_lock = threading.Lock()


class _Request(ctypes.Structure):
    """What `glslang_compile_1_2` takes. It is internal to slangpy, whose version is pinned."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("path", ctypes.c_char_p),
        ("start", ctypes.c_void_p),
        ("end", ctypes.c_void_p),
        ("on_message", _Receiver),
        ("message_data", ctypes.c_void_p),
        ("on_output", _Receiver),
        ("output_data", ctypes.c_void_p),
        ("stage", ctypes.c_int),
        ("action", ctypes.c_uint),
        ("optimisation", ctypes.c_uint),
        ("debug", ctypes.c_uint),
        ("target", ctypes.c_char_p),
        ("version", ctypes.c_int * 3),
        ("entry", ctypes.c_char_p),
    )


def find_compiler() -> Path:
    """The library that GGPY_GLSLANG names, or slangpy's copy of it, or the program glslc."""
    if named := os.environ.get("GGPY_GLSLANG"):
        if not os.path.isfile(named):
            raise BackendError(f"vulkan: GGPY_GLSLANG names {named}, which is not a file")
        return Path(named).absolute()
    spec = importlib.util.find_spec("slangpy")  # importing it would load all of Slang
    for folder in (spec and spec.submodule_search_locations) or ():
        for library in Path(folder).glob("*slang-glslang*"):
            return library
    if program := shutil.which("glslc"):
        return Path(program)
    raise BackendError(NO_COMPILER)


def limited_to_compiler(gpu: Gpu, compiler: Path) -> Gpu:
    """The GPU, without the features that a system's glslc is too old to express."""
    if compiler.stem != "glslc":
        return gpu

    def knows(extension: str) -> bool:
        source = f"#version 460\n#extension {extension} : require\nvoid main() {{}}\n"
        return bool(_through_program(compiler, source.encode())[0])

    return replace(
        gpu,
        integer_dot=gpu.integer_dot and knows("GL_EXT_integer_dot_product"),
        matrices=gpu.matrices and knows("GL_KHR_cooperative_matrix"),
    )


def spirv(code: Code, compiler: Path) -> bytes:
    def build() -> bytes:
        run = _through_program if compiler.stem == "glslc" else _through_library
        binary, messages = run(compiler, code.source.encode())
        if not binary:
            log = messages.decode(errors="replace").strip()
            raise BackendError(f"vulkan: the shader {code.name} did not compile: {log}")
        return binary

    key = f"{compiler.name} {compiler.stat().st_size} {SPIRV_VERSION} {code.source}"
    return cached("vulkan", code.name, key, build)


@functools.cache
def _entry(library: Path) -> Callable[[object], int]:
    try:
        return ctypes.CDLL(str(library)).glslang_compile_1_2
    except (OSError, AttributeError) as error:
        raise BackendError(f"vulkan: {library} is not Slang's glslang library: {error}") from None


def _through_library(library: Path, source: bytes) -> tuple[bytes, bytes]:
    output: list[bytes] = []
    messages: list[bytes] = []
    text = ctypes.create_string_buffer(source)
    request = _Request(
        size=ctypes.sizeof(_Request),
        path=b"shader.comp",
        start=ctypes.addressof(text),
        end=ctypes.addressof(text) + len(source),
        on_message=_Receiver(lambda at, size, _: messages.append(ctypes.string_at(at, size))),
        on_output=_Receiver(lambda at, size, _: output.append(ctypes.string_at(at, size))),
        stage=_COMPUTE_STAGE,
        version=SPIRV_VERSION,
        entry=b"main",
    )
    with _library_lock:
        failed = _entry(library)(ctypes.byref(request))
    return b"" if failed else b"".join(output), b"".join(messages)


def _through_program(program: Path, source: bytes) -> tuple[bytes, bytes]:
    command = [str(program), "-fshader-stage=compute", "--target-env=vulkan1.2", "-o", "-", "-"]
    done = subprocess.run(command, input=source, capture_output=True, check=False)
    return b"" if done.returncode else done.stdout, done.stderr
