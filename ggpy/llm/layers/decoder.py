"""A pre-norm decoder, which most architectures fill with their own layers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import ggpy as gg
from ggpy import Tensor
from ggpy.formats.settings import Settings
from ggpy.llm.checkpoint import pooling
from ggpy.llm.layers.attention import WINDOW, Attention, Sizes, window_of
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Embedding, RmsNorm, SwiGlu
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.mtp import Block, MtpHead
from ggpy.llm.layers.network import Network, TwoPartLayer
from ggpy.llm.layers.rope import LONG_FACTORS, LongRope, Rope

Norm = Callable[[Tensor], Tensor]
FeedForward = Callable[[Tensor], Tensor]

# GGUF settings that would change a built-in model, each with the values that have no effect.
# For a scale, 0 means none.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    pooling.TYPE: pooling.UNPOOLED,
    "hidden_activation": ("silu", "swish", "swiglu"),
    "use_parallel_residual": (False,),
    "swin_norm": (False,),
    "attention.sliding_window": (0,),
    "attention.scale": (0,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.temperature_scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.indexer.top_k": (0,),
    "attn_logit_softcapping": (0,),
    "router_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "kda.gate_lower_bound": (),
    "attention.output_scale": (0, 1),
    "attention.value_scale": (0, 1),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "rope.scaling_beta": (0,),  # Ollama's name for the temperature scale
    "rope.scaling.alpha": (0, 1),
}
_BY_LAYER = ("swiglu_clamp_exp", "swiglu_clamp_shexp")


@dataclass(frozen=True)
class Layer(TwoPartLayer):
    mixer_norm: Norm
    mixer: Block  # attention, or whatever else looks at other tokens
    feed_forward_norm: Norm
    feed_forward: FeedForward

    def across_tokens(self, x: Tensor, batch: Batch) -> Tensor:
        return x + self.mixer(self.mixer_norm(x), batch)

    def per_token(self, x: Tensor) -> Tensor:
        return x + self.feed_forward(self.feed_forward_norm(x))


@dataclass(frozen=True)
class Residual:
    """A layer of one part."""

    norm: Norm
    part: Block

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return x + self.part(self.norm(x), batch)


def decoder(
    file: Loader,
    layer: Callable[[int], Block],
    width: int,
    mtp_layer: Callable[[int], Block] | None = None,
    *,
    norm: Norm | None = None,
    honoured: Collection[str] = (),
) -> Network:
    """An embedding, `layer(index)` for each block, and a head that may be tied.

    `mtp_layer` builds the block of an MTP head. Of several such blocks, the first does all drafts.
    `norm` is the head's, if that is no RMS norm. `honoured` are the settings that the caller reads,
    of those that other models refuse.
    """
    refuse_variants(file, [*honoured, pooling.TYPE])
    file.settings.allow_only(pooling.TYPE, *pooling.UNPOOLED, *pooling.BY_NAME.values())
    embedding = Embedding(file, width)
    layers = [layer(index) for index in range(_count_layers(file))]
    norm = norm or RmsNorm(file, "output_norm", width)
    is_tied = "output.weight" not in file
    output = embedding.table if is_tied else file.matrix("output.weight", *embedding.table.shape)
    mtp = None
    if mtp_layer and file.wants_mtp and len(layers) < file.settings.size("block_count"):
        mtp = MtpHead(file, len(layers), mtp_layer, embedding.table, norm, output)
    return Network(
        embedding.vocabulary,
        embed=embedding,
        layers=layers,
        head=lambda x: gg.mul_mat(output, norm(x)),
        context=file.settings.size("context_length"),
        mtp=mtp,
        hidden=norm,
    )


def dense_feed_forward(file: Loader, block: str, width: int) -> FeedForward:
    return SwiGlu(file, f"{block}.ffn", width, file.settings.size("feed_forward_length"))


def rotary_decoder(
    file: Loader,
    rope_mode: str,
    attention: type[Attention] = Attention,
    feed_forward: Callable[[Loader, str, int], FeedForward] = dense_feed_forward,
) -> Network:
    """A `decoder` whose layers all have RMS norms, attention with one RoPE, and a feed-forward."""
    sizes = Sizes(file.settings)
    rope = (LongRope if LONG_FACTORS in file else Rope.read)(file, sizes.head_size, rope_mode)

    def layer(index: int) -> Layer:
        name = f"blk.{index}"
        return Layer(
            RmsNorm(file, f"{name}.attn_norm", sizes.width),
            attention(file, f"{name}.attn", sizes, rope, window_of(file.settings, index)),
            RmsNorm(file, f"{name}.ffn_norm", sizes.width),
            feed_forward(file, name, sizes.width),
        )

    network = decoder(file, layer, sizes.width, honoured=[WINDOW])
    return replace(network, short_context=rope.short_context)


def refuse_variants(file: Loader, honoured: Collection[str] = ()) -> None:
    settings = file.settings
    for key, values in _NEUTRAL.items():
        if key not in honoured:
            settings.allow_only(key, *values)
    for key in _BY_LAYER:
        settings.allow_only(key, 0, [0] * min(settings.size("block_count"), 4096))
    # These weights were rotated, and need their inputs rotated to match.
    Settings(settings.path, settings.values).allow_only("prism.hadamard.version")


def _count_layers(file: Loader) -> int:
    """Leaves out the multi-token prediction (MTP) blocks, which do not affect the logits."""
    settings = file.settings
    blocks, drafting = settings.size("block_count"), settings.get("nextn_predict_layers", int, 0)
    if not 0 <= drafting < blocks:
        raise settings.error("nextn_predict_layers", f"expected fewer than the {blocks} blocks")
    file.skip_blocks(range(blocks - drafting, blocks))
    return blocks - drafting
