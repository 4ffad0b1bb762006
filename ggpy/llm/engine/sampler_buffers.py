"""The device buffers through which a step passes logits to the sampler and gets the next token."""

import numpy as np

import ggpy as gg


class SamplerBuffers:
    def __init__(self, vocabulary: int) -> None:
        self.logits = gg.state(np.broadcast_to(np.float32(0), (1, vocabulary)), name="logits")
        self.token = gg.state(np.zeros((1, 1), np.float32), name="token")
        # A plan fetches an id to check it, unless the graph shows that it is in range.
        self.ids = gg.cast(gg.clamp(self.token, 0, vocabulary - 1), "i32")
