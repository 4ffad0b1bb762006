"""A few rows of activations times a block's rows of weights, inside a larger kernel."""

from typing import NamedTuple

from ggpy.codegen.gpu.matmul import Matmul
from ggpy.codegen.ir.program import LONGEST_SUM, Access
from ggpy.rounding import ceil_div, power_above
from ggpy_vulkan.kernels.source import VEC, Shader, render


class Activations(NamedTuple):
    """For row `r`, the expression of the quad at column `k + 4 * j`, or of Q8 fragment `k / 32`."""

    expression: str
    is_q8: bool = False


def in_memory(matmul: Matmul, access: Access, offset: str) -> Activations:
    """Activations that are read where they lie, as f32."""
    place, k = f"p{access.buffer}, {offset} + k + 4 * j", matmul.dot.k
    if access.alignment % VEC == k % matmul.fragment == 0:
        return Activations(f"read_quad_f32({place})")
    return Activations(f"read_loose_f32({place}, {k} - k - 4 * j)")


class Walk(NamedTuple):
    """In each of the `rounds`, each thread group of `lanes` threads takes `columns` rows of
    weights, and multiplies them by `rows` rows of activations. If it `overlaps`, it fetches the
    next weights before it multiplies, and otherwise after."""

    lanes: int
    columns: int = 1
    rounds: int = 1
    rows: int = 1
    overlaps: bool = False


class BlockMatvec:
    """Its weights start at `first_column`. A thread keeps up to `held` bytes of them in registers.

    With `paired`, the activations must be Q8, in the order of the format's paired fragments.
    """

    def __init__(
        self,
        shader: Shader,
        matmul: Matmul,
        name: str,
        offset: str,
        *,
        width: int,
        walk: Walk,
        held: float,
        paired: bool = False,
    ) -> None:
        self._long_sum = matmul.dot.k > LONGEST_SUM * walk.lanes
        self._prefetches, self._started = not shader.gpu.software, False
        self._subgroups = ceil_div(walk.lanes, shader.gpu.subgroup)
        columns = shader.threads // walk.lanes * walk.columns * walk.rounds
        self._sums = columns * power_above(walk.rows)
        self._partials = VEC * shader.take(self._sums * self._subgroups)
        ahead = matmul.ahead(walk.lanes, walk.columns, held) if self._prefetches else 1
        self._slots = shader.weights(matmul, paired) | walk._asdict()
        self._slots |= {"name": name, "offset": offset, "width": width, "ahead": ahead}
        self._slots |= {"block_columns": columns, "padded_rows": power_above(walk.rows)}

    def _fetch(self, round: str, first_iteration: str) -> str:
        return render("fetch.comp", round=round, first_iteration=first_iteration, **self._slots)

    def start(self) -> str:
        """Start the first loads, which then overlap whatever comes before `multiply`."""
        self._started = True
        declaration = "{raw} {name}[{ahead}][{columns}];\n".format(**self._slots)
        return declaration + self._fetch("0", "0") * self._prefetches

    def multiply(self, activations: Activations) -> str:
        next_iteration, held, before, after = "last ? 0 : first_iteration + AHEAD", "{name}", "", ""
        if not self._prefetches:
            before = self._fetch("round", "first_iteration")
        elif self._slots["overlaps"]:  # the last turn fetches too, from the cache, to save a branch
            rounds, held = self._slots["rounds"], "now"
            fetch = self._fetch(f"min(round + int(last), {rounds} - 1)", next_iteration)
            before = "const {raw} now[AHEAD][COLUMNS] = {name};\n".format(**self._slots)
            before += f"if ({rounds} > 1 || ITERATIONS > AHEAD) {{\n{fetch}}}"
        else:
            after = self._fetch("round + int(last)", next_iteration)
        return render(
            "block_matvec.comp",
            long_sum=self._long_sum,
            fetch_first="" if self._started else self.start(),
            fetch_before=before,
            fetch_after=after,
            held=held.format(**self._slots),
            activations=activations.expression,
            is_q8=int(activations.is_q8),
            partials=self._partials,
            **self._slots,
        )

    def result(self, at: str) -> str:
        """After a barrier: one of the block's results, which count by row and then by column."""
        return f"shared_sum({self._partials} + int({at}), {self._subgroups}, {self._sums})"
