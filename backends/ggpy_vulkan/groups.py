"""The rows of MUL_MAT_ID sorted by expert, so that a tile of them shares one matrix."""

from typing import NamedTuple

from ggpy import Span, Tensor, mul_mat_id
from ggpy.graph.op import Kind
from ggpy.rounding import round_up
from ggpy_vulkan.launch import Argument, Card, Launch, Scratch
from ggpy_vulkan.source import RUN, Shader, filled


class Groups(NamedTuple):
    ids: Tensor  # [tokens, chosen]
    experts: int

    @staticmethod
    def of(span: Span) -> "Groups | None":
        """They pay once rows outnumber experts. All matmuls must take the same ids from memory."""
        matmuls = span.nodes_of(Kind.MATMUL)
        if any(node.op is not mul_mat_id for node in matmuls):
            return None
        (ids, experts), *others = {(node.inputs[2], node.inputs[0].shape[0]) for node in matmuls}
        ids = ids.reshape(-1, ids.shape[-1])
        in_memory = ids.base in span.inputs and ids.base.literal is None
        return Groups(ids, experts) if in_memory and not others and ids.size > experts else None

    def tiles(self, tile_rows: int) -> int:
        return self.ids.size // tile_rows + self.experts

    def lists(self, tile_rows: int, start: int) -> dict[str, Scratch]:
        """The sorted rows and each tile's range of them, in scratch memory from `start`."""
        order = Scratch(round_up(4 * self.ids.size, 16), start)
        return {"order": order, "ranges": Scratch(16 * self.tiles(tile_rows), order.stop)}

    def launch(self, card: Card, tile_rows: int, start: int) -> Launch:
        shader = Shader(card, None if card.software else card.most_threads)
        shader.take(RUN)
        arguments: dict[str, Argument] = {
            **self.lists(tile_rows, start),
            **dict(zip(("token_stride", "choice_stride"), self.ids.layout.strides)),
            "ids": self.ids,
            "rows": self.ids.size,
            "chosen": self.ids.shape[1],
            "experts": self.experts,
            "tile_rows": tile_rows,
        }
        launch = shader.launch("groups", filled("groups.comp"), arguments, self.experts)
        return launch._replace(light=True)
