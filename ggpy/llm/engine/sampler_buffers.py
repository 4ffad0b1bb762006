"""On a GPU, a step leaves its logits here for the sampler, which leaves the next step's tokens."""

import numpy as np

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.engine.chunks import MOST_LOGIT_ROWS

MOST_IDS = 2**24
"""They pass through F32."""


class SamplerBuffers:
    """Row `i` of `tokens` is the one that was sampled from row `i` of `logits`."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        zeros = np.broadcast_to(np.float32(0), (1, vocabulary))
        self.logits = gg.state(zeros, name="logits", rows=gg.dim("buffer_rows", MOST_LOGIT_ROWS))
        self.tokens = gg.state(np.zeros((MOST_LOGIT_ROWS, 1), np.float32), name="sampled")

    def resolved(self, tokens: Tensor) -> Tensor:
        """The ids, where `~i` stands for the token in row `i`."""
        given = gg.cast(tokens, "f32")
        sampled = gg.get_rows(self.tokens, as_index(-1 - given, MOST_LOGIT_ROWS))[..., 0]
        return as_index(gg.where(gg.less(given, 0.0), sampled, given), self._vocabulary)


def as_index(values: Tensor, count: int) -> Tensor:
    """A plan fetches an index to check it, unless the graph shows that it is in range."""
    return gg.cast(gg.clamp(values, 0, count - 1), "i32")
