"""ggpy: write plain ops, and a scheduler fuses them on the backend of your choice."""

from ggpy.backend import Backend
from ggpy.discovery import backends, devices
from ggpy.errors import BackendError, Error, FileError, ShapeError
from ggpy.fusion.registry import Kernel, Registry
from ggpy.fusion.template import pattern
from ggpy.graph.dtypes import dtypes
from ggpy.graph.leaves import State, const, input, state
from ggpy.graph.ops.attention import flash_attn_ext
from ggpy.graph.ops.elementwise import (
    add,
    cos,
    div,
    exp,
    log,
    maximum,
    mul,
    neg,
    relu,
    scale,
    sigmoid,
    silu,
    sin,
    sqr,
    sqrt,
    sub,
    swiglu,
    tanh,
)
from ggpy.graph.ops.matmul import mul_mat
from ggpy.graph.ops.movement import cast, concat, cont, get_rows, repeat, set_rows
from ggpy.graph.ops.recurrence import rwkv_wkv7
from ggpy.graph.ops.rope import rope
from ggpy.graph.ops.rows import l2_norm, max_rows, norm, rms_norm, soft_max, sum_rows
from ggpy.graph.tensor import Tensor
from ggpy.host import HostBackend
from ggpy.schedule.compile import compile
from ggpy.schedule.plan import Plan
from ggpy.span import Span

__all__ = [
    "Backend",
    "BackendError",
    "Error",
    "FileError",
    "HostBackend",
    "Kernel",
    "Plan",
    "Registry",
    "ShapeError",
    "Span",
    "State",
    "Tensor",
    "add",
    "backends",
    "cast",
    "compile",
    "concat",
    "const",
    "cont",
    "cos",
    "devices",
    "div",
    "dtypes",
    "exp",
    "flash_attn_ext",
    "get_rows",
    "input",
    "l2_norm",
    "log",
    "max_rows",
    "maximum",
    "mul",
    "mul_mat",
    "neg",
    "norm",
    "pattern",
    "relu",
    "repeat",
    "rms_norm",
    "rope",
    "rwkv_wkv7",
    "scale",
    "set_rows",
    "sigmoid",
    "silu",
    "sin",
    "soft_max",
    "sqr",
    "sqrt",
    "state",
    "sub",
    "sum_rows",
    "swiglu",
    "tanh",
]
