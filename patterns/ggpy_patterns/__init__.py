"""The pattern library. Defining a pattern registers nothing; backends declare those they fuse.

May import `ggpy`, but no backend.
"""

from ggpy_patterns.named import add_mul, key_adjust, lerp, norm_mul, norm_mul_add, rwkv_rk
from ggpy_patterns.programs import matmul_program, recurrence_program, row_program
from ggpy_patterns.routing import top_k_routing

NAMED = (lerp, add_mul, norm_mul, norm_mul_add, key_adjust, rwkv_rk)
"""The templates, all of which are row programs."""

__all__ = [
    "NAMED",
    "add_mul",
    "key_adjust",
    "lerp",
    "matmul_program",
    "norm_mul",
    "norm_mul_add",
    "recurrence_program",
    "row_program",
    "rwkv_rk",
    "top_k_routing",
]
