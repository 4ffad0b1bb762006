"""A decoder with sandwich norms, one on each side of a branch, and with a scaled embedding."""

import dataclasses
from collections.abc import Callable, Collection

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.layers import decoder as pre_norm
from ggpy.llm.layers.attention import WINDOW
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import RmsNorm
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.mtp import Block
from ggpy.llm.layers.network import Network, TwoPartLayer

_ACTIVATION, _LOGIT_CAP = "hidden_activation", "final_logit_softcapping"


class Layer(TwoPartLayer):
    def __init__(
        self,
        file: Loader,
        name: str,
        width: int,
        attention: Block,
        feed_forward: Callable[[Tensor], Tensor],
    ) -> None:
        self.attention, self.dense = attention, feed_forward
        self.before_attention = RmsNorm(file, f"{name}.attn_norm", width)
        self.after_attention = RmsNorm(file, f"{name}.post_attention_norm", width)
        self.before_feed_forward = RmsNorm(file, f"{name}.ffn_norm", width)
        self.after_feed_forward = RmsNorm(file, f"{name}.post_ffw_norm", width)

    def across_tokens(self, x: Tensor, batch: Batch) -> Tensor:
        return x + self.after_attention(self.attention(self.before_attention(x), batch))

    def per_token(self, x: Tensor) -> Tensor:
        return x + self.after_feed_forward(self.feed_forward(x))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.dense(self.before_feed_forward(x))


def decoder(
    file: Loader, layer: Callable[[int], Block], width: int, honoured: Collection[str] = ()
) -> Network:
    settings = file.settings
    settings.allow_only(_ACTIVATION, "gelu", "geglu", "gelu_pytorch_tanh")
    plain = pre_norm.decoder(
        file, layer, width, honoured=[WINDOW, _ACTIVATION, _LOGIT_CAP, *honoured]
    )
    network = dataclasses.replace(plain, embed=lambda tokens: plain.embed(tokens) * width**0.5)
    if not settings.get(_LOGIT_CAP, float, 0.0):
        return network
    cap = settings.positive(_LOGIT_CAP)
    return dataclasses.replace(network, head=lambda x: gg.tanh(plain.head(x) / cap) * cap)
