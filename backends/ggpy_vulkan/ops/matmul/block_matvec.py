"""One row of activations times a block's rows of weights, inside a larger kernel."""

from typing import NamedTuple

from ggpy.codegen.gpu.matmul import Matmul
from ggpy.codegen.ir.program import LONGEST_SUM, Access
from ggpy.rounding import ceil_div
from ggpy_vulkan.kernels.source import VEC, Shader, render, weights_slots


class Activations(NamedTuple):
    """The expression of the quad at column `k + 4 * j`, or of the Q8 activations at `k`."""

    expression: str
    is_q8: bool = False


def in_memory(matmul: Matmul, access: Access, offset: str) -> Activations:
    """Activations that are read where they lie, as f32."""
    place, k = f"p{access.buffer}, {offset} + k + 4 * j", matmul.dot.k
    if access.alignment % VEC == k % matmul.fragment == 0:
        return Activations(f"read_quad_f32({place})")
    return Activations(f"read_loose_f32({place}, {k} - k - 4 * j)")


class BlockMatvec:
    """Each thread group of `lanes` threads takes `columns` rows, starting from `first_column`.

    A thread keeps up to `held` bytes of weights in registers.
    """

    def __init__(
        self,
        shader: Shader,
        matmul: Matmul,
        name: str,
        offset: str,
        *,
        width: int,
        lanes: int,
        columns: int,
        held: float,
    ) -> None:
        self._long_sum = matmul.dot.k > LONGEST_SUM * lanes
        self._early = not shader.gpu.software
        self._subgroups = ceil_div(lanes, shader.gpu.subgroup)
        self._partials = VEC * shader.take(shader.threads // lanes * columns * self._subgroups)
        ahead = matmul.ahead(lanes, columns, held) if self._early else 1
        self._declaration = f"{weights_slots(matmul)['raw']} {name}[{ahead}][{columns}];\n"
        self._slots = weights_slots(matmul) | {"name": name, "offset": offset, "width": width}
        self._slots |= {"lanes": lanes, "columns": columns, "ahead": ahead}

    def start(self) -> str:
        """Start the first loads, which then overlap whatever comes before `multiply`."""
        fetch = render("fetch.comp", first_iteration=0, **self._slots)
        return self._declaration + fetch * self._early

    def multiply(self, activations: Activations) -> str:
        return render(
            "block_matvec.comp",
            early=self._early,
            long_sum=self._long_sum,
            fetch_more=render("fetch.comp", first_iteration="first_iteration", **self._slots),
            activations=activations.expression,
            is_q8=int(activations.is_q8),
            partials=self._partials,
            **self._slots,
        )

    def result(self, column: str) -> str:
        """After a barrier: the result of one of the block's columns."""
        count = self._subgroups
        return f"shared_sum({self._partials} + int({column}) * {count}, {count})"
