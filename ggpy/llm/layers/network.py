"""`Network`, the result of an architecture's `build`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ggpy import Tensor
from ggpy.llm.layers.batch import Batch


@dataclass(frozen=True)
class Network:
    """A model's mathematics. Activations are `[sequences, tokens, width]`."""

    vocabulary: int
    embed: Callable[[Tensor], Tensor]
    layers: Sequence[Callable[[Tensor, Batch], Tensor]]
    head: Callable[[Tensor], Tensor]  # sees only the rows whose logits are wanted
    context: int | None = None  # the longest sequence it was trained on, if that is a limit

    def outputs(self, batch: Batch, logits: str) -> list[Tensor]:
        """The graph of a step, with the logits of "all" its tokens, of the "last", or "none"."""
        x = self.embed(batch.tokens)
        for layer in self.layers:
            x = layer(x, batch)
        return self.ending(x, batch, logits)

    def ending(self, x: Tensor, batch: Batch, logits: str) -> list[Tensor]:
        return [] if logits == "none" else [self.head(x if logits == "all" else batch.last(x))]
