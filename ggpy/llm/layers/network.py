"""`Network`, the result of an architecture's `build`."""

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.cache.pools import Pool
from ggpy.llm.layers.batch import Batch, BatchShape
from ggpy.llm.layers.mtp import MtpHead

Layers = Sequence[Callable[[Tensor, Batch], Tensor]]


class TwoPartLayer(abc.ABC):
    """Only its first part looks at other tokens. In the last layer of a prefill, the second part
    therefore runs just for the rows whose logits are wanted."""

    @abc.abstractmethod
    def across_tokens(self, x: Tensor, batch: Batch) -> Tensor: ...

    @abc.abstractmethod
    def per_token(self, x: Tensor) -> Tensor: ...

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.per_token(self.across_tokens(x, batch))


@dataclass(frozen=True)
class Network:
    """A model's mathematics. Activations are `[sequences, tokens, width]`."""

    vocabulary: int
    embed: Callable[[Tensor], Tensor]
    layers: Layers
    head: Callable[[Tensor], Tensor]  # sees only the rows whose logits are wanted
    context: int | None = None  # the longest sequence it was trained on, if that is a limit
    mtp: MtpHead | None = None
    hidden: Callable[[Tensor], Tensor] | None = None  # in place of the head, for embeddings
    # A longer sequence is `Batch.is_long`, so one that grows past this has its tokens fed again.
    short_context: int | None = None

    def outputs(self, batch: Batch, logits: str) -> list[Tensor]:
        """The graph of a step, with logits for "all" tokens, the "last" ones, or "none"."""
        return self.ending(self.embed(batch.tokens), self.layers, batch, logits)

    def whole_graph(self, batch: Batch) -> list[Tensor]:
        """The results of a step that reads every weight and updates every pool."""
        x = through(self.layers, self.embed(batch.tokens), batch)
        drafts = [self.mtp.follow(x, batch)] if self.mtp else []
        return [self.head(x), *drafts, *batch.updates.values()]

    def ending(self, x: Tensor, layers: Layers, batch: Batch, logits: str) -> list[Tensor]:
        """The outputs, from the input of the last few layers."""
        picks_rows = logits not in ("all", "none") and batch.shape.tokens is not None
        if picks_rows and not self.mtp and layers and isinstance(last := layers[-1], TwoPartLayer):
            x = last.across_tokens(through(layers[:-1], x, batch), batch)
            return [self.head(last.per_token(batch.logit_rows(x)[None])[0])]
        x = through(layers, x, batch)
        if self.mtp:
            self.mtp.follow(x, batch)
        return (
            [] if logits == "none" else [self.head(x if logits == "all" else batch.logit_rows(x))]
        )


def through(layers: Layers, x: Tensor, batch: Batch) -> Tensor:
    for layer in layers:
        x = layer(x, batch)
    return x


def set_kv_dtype(network: Network, pools: list[Pool], dtype: str | None) -> None:
    """A block of Q8_0 must lie within a head, and only a trace shows the heads' sizes."""
    caches = [pool for pool in pools if pool.per_token] if dtype else []
    if caches and dtype == "q8_0":
        network.outputs(batch := Batch.blank(pools, BatchShape()), "none")
        for pool in caches:
            sizes = batch.head_sizes.get(pool, pool.shape)
            pool.block = math.gcd(32, *sizes)
            if pool.block < 4:
                raise gg.Error(
                    f'load: kv_dtype="q8_0" needs heads whose size is a multiple of 4, and those '
                    f"of {pool.name!r} have {' and '.join(map(str, dict.fromkeys(sizes)))}"
                )
    for pool in caches:
        pool.dtype = str(dtype)
