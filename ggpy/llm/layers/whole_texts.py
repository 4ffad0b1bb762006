"""`WholeTexts`: a ragged step that holds all of each text, and so needs no KV cache."""

from typing import Any

import numpy as np

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.cache.pools import PAGE_SIZE, PAGES, Pool, pages_for
from ggpy.llm.layers.batch import Batch, BatchShape

Text = tuple[list[int], int]
"""Its tokens, and how many of them are in the first segment."""


class WholeTexts(Batch):
    """Keys and values are gathered into pages that last for one layer, so no text is padded."""

    def __init__(self, most_texts: int, most_tokens: int) -> None:
        texts, tokens = gg.dim("texts", most_texts), gg.dim("tokens", most_tokens)
        pages = pages_for(most_tokens)
        super().__init__({}, BatchShape(texts, tokens, texts, gg.dim("table_width", pages)))
        self.segments = self._input("segments", 1, tokens)
        self._last_positions = self._input("last_positions", 1, tokens)
        self._key_rows = self._input("key_rows", gg.dim("pages", pages + most_texts) * PAGE_SIZE)

    def attend_to_all(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Bidirectional attention: each token sees what the last of its text would."""
        k, v, pages = self._paged(k), self._paged(v), self._pages[PAGES]
        return gg.paged_attn(q, k, v, pages, self._last_positions, offsets=self._offsets)

    def is_long(self, short_context: int) -> Tensor:
        return self._last_positions >= short_context

    def _attend(
        self, pool: Pool, q: Tensor, k: list[Tensor], v: list[Tensor], **options: Any
    ) -> Tensor:
        options |= {"offsets": self._offsets, "window": pool.window}
        return gg.paged_attn(q, k[0], v[0], self._pages[PAGES], self.positions, **options)

    def _append(self, pool: Pool, x: Tensor) -> list[Tensor]:
        self._appended[pool] = [self._paged(x)]
        return self._appended[pool]

    def _paged(self, x: Tensor) -> Tensor:
        _, tokens, heads, size = x.shape
        rows = gg.get_rows(x.reshape(tokens, heads * size), self._key_rows)
        return rows.reshape(-1, PAGE_SIZE, heads, size)


def inputs_of(texts: list[Text]) -> dict[str, np.ndarray]:
    """The inputs of a `WholeTexts`, but for its "logit_rows"."""
    lengths = np.array([len(tokens) for tokens, _ in texts])
    offsets = np.append(0, lengths.cumsum())
    positions = np.arange(offsets[-1]) - offsets[:-1].repeat(lengths)
    pages = -(-lengths // PAGE_SIZE)
    first_pages = pages.cumsum() - pages
    key_rows = np.zeros(pages.sum() * PAGE_SIZE, np.int32)
    key_rows[first_pages.repeat(lengths) * PAGE_SIZE + positions] = np.arange(offsets[-1])
    return {
        "tokens": np.concatenate([tokens for tokens, _ in texts])[None],
        "positions": positions[None],
        "last_positions": (lengths - 1).repeat(lengths)[None],
        "segments": (positions >= np.repeat([x for _, x in texts], lengths)).astype(np.int32)[None],
        "offsets": offsets,
        PAGES: first_pages[:, None] + np.minimum(np.arange(pages.max()), pages[:, None] - 1),
        "key_rows": key_rows,
    }
