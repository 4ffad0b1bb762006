"""ggml's CPU backend, through ctypes."""

import ctypes
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np

F32, F16, I32 = 0, 1, 26
TYPES = {F32: np.float32, F16: np.float16, I32: np.int32}


class _Settings(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _TensorHead(ctypes.Structure):
    _fields_ = (("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4))


class Ggml:
    """`ggml.name(...)` calls `ggml_name(context, ...)`, with arrays as tensors."""

    def __init__(self, folder):
        self._base = ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self._cpu = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self._context = self.plain("init", _Settings(64 << 20, None, False))

    def close(self):
        self.plain("free", self._context)

    def plain(self, name, *arguments):
        """Call a function that takes no context."""
        function = getattr(self._base, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*map(self._argument, arguments)))

    def __getattr__(self, name):
        return lambda *arguments: self.plain(name, self._context, *arguments)

    def _argument(self, value):
        if isinstance(value, np.ndarray):
            kind = next(kind for kind, dtype in TYPES.items() if value.dtype == dtype)
            tensor = self.new_tensor(kind, value.ndim, (c_int64 * value.ndim)(*value.shape[::-1]))
            ctypes.memmove(self.plain("get_data", tensor), value.tobytes(), value.nbytes)
            return tensor
        return c_float(value) if isinstance(value, float) else value

    def compute(self, tensor):
        """The tensor's values, with four axes."""
        graph = self.new_graph()
        self.plain("build_forward_expand", graph, tensor)
        assert self._cpu.ggml_graph_compute_with_ctx(self._context, graph, 1) == 0
        head = _TensorHead.from_address(tensor.value)
        values = np.empty(head.ne[::-1], TYPES[head.type])
        ctypes.memmove(values.ctypes.data, self.plain("get_data", tensor), values.nbytes)
        return values
