"""One row of activations times a block's rows of weights, inside a larger kernel."""

from typing import NamedTuple

from ggpy.codegen.gpu.products import Product
from ggpy.codegen.ir.program import LONGEST_SUM, Access
from ggpy.rounding import ceil_div
from ggpy_vulkan.source import RUN, Shader, filled, weights_slots


class Activations(NamedTuple):
    """The expression of the quad from column `k + 4 * j`, or of the `Bytes` from column `k`."""

    expression: str
    in_bytes: bool = False


def in_memory(product: Product, access: Access, offset: str) -> Activations:
    """Activations that are read where they lie, as f32."""
    place, depth = f"p{access.buffer}, {offset} + k + 4 * j", product.dot.k
    if access.alignment % RUN == depth % product.piece == 0:
        return Activations(f"read_quad_f32({place})")
    return Activations(f"read_loose_f32({place}, {depth} - k - 4 * j)")


class Multiplier:
    """Teams of `lanes` threads each take `columns` of the `width` rows, from `first_column` on.

    A thread keeps up to `held` bytes of weights in registers.
    """

    def __init__(
        self,
        shader: Shader,
        product: Product,
        name: str,
        offset: str,
        *,
        width: int,
        lanes: int,
        columns: int,
        held: float,
    ) -> None:
        self._long_sum = product.dot.k > LONGEST_SUM * lanes
        self._early = not shader.card.software
        self._subgroups = ceil_div(lanes, shader.card.subgroup)
        self._partials = RUN * shader.take(shader.threads // lanes * columns * self._subgroups)
        ahead = product.ahead(lanes, columns, held) if self._early else 1
        self._declaration = f"{weights_slots(product)['raw']} {name}[{ahead}][{columns}];\n"
        self._slots = weights_slots(product) | {"name": name, "offset": offset, "width": width}
        self._slots |= {"lanes": lanes, "columns": columns, "ahead": ahead}

    def start(self) -> str:
        """Start the first loads, which then overlap whatever comes before `multiply`."""
        fetch = filled("fetch.comp", first_trip=0, **self._slots)
        return self._declaration + fetch * self._early

    def multiply(self, activations: Activations) -> str:
        return filled(
            "product.comp",
            early=self._early,
            long_sum=self._long_sum,
            fetch_more=filled("fetch.comp", first_trip="first_trip", **self._slots),
            activations=activations.expression,
            in_bytes=int(activations.in_bytes),
            partials=self._partials,
            **self._slots,
        )

    def result(self, column: str) -> str:
        """After a barrier: the result of one of the block's columns."""
        return (
            f"shared_sum({self._partials} + int({column}) * {self._subgroups}, {self._subgroups})"
        )
