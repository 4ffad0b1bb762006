"""A pre-norm decoder, and the attention and RoPE that several architectures share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ggpy as gg
from ggpy import Tensor
from ggpy.formats.settings import Settings
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Embedding, Linear, RmsNorm, merge_heads, split, split_heads
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.mtp import MtpHead
from ggpy.llm.layers.network import Network

# GGUF settings that would change any built-in model, each with the values that have no effect.
# For a scale, 0 means none.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "pooling_type": (0, -1, 2**32 - 1),  # any other makes an embedding model or a reranker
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
    "rope.scaling.alpha": (0, 1),
}
_BY_LAYER = ("swiglu_clamp_exp", "swiglu_clamp_shexp")


class Sizes:
    """The sizes of a decoder's attention, read from its settings."""

    def __init__(self, settings: Settings) -> None:
        self.width = settings.size("embedding_length")
        self.heads = settings.size("attention.head_count")
        self.kv_heads = settings.size("attention.head_count_kv", self.heads)
        if self.heads % self.kv_heads:
            problem = f"it must divide the {self.heads} heads"
            raise settings.error("attention.head_count_kv", problem)
        self.head_size = settings.size("attention.key_length", self.width // self.heads)
        settings.allow_only("attention.value_length", self.head_size)
        self.eps = settings.positive("attention.layer_norm_rms_epsilon")


class Rope:
    def __init__(self, file: Loader, head_size: int, mode: str) -> None:
        settings = file.settings
        self.size = settings.size("rope.dimension_count", head_size)
        if self.size % 2 or self.size > head_size:
            raise settings.error("rope.dimension_count", f"expected even, and {head_size} at most")
        self.mode = mode
        self.base = settings.positive("rope.freq_base", 10000.0)
        self.scaling = _read_scaling(file)
        name = "rope_freqs.weight"
        self.factors = file.vector(name, self.size // 2) if name in file else None

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        options = {"factors": self.factors, "freq_base": self.base, **self.scaling}
        return gg.rope(x, positions, self.size, self.mode, **options)


def _read_scaling(file: Loader) -> dict[str, Any]:
    settings = file.settings
    settings.allow_only("rope.scaling.type", "none", "linear", "yarn")
    settings.allow_only("rope.scaling.attn_factor", 1)
    kind = settings.get("rope.scaling.type", str, "linear")
    # Older files have the second name, and a factor of 0 means none.
    key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    if kind == "none" or not settings.get(key, float, 0):
        return {}
    scaling = {"freq_scale": 1 / settings.positive(key)}
    if kind == "linear":
        return scaling
    for option in ("ext_factor", "attn_factor", "log_multiplier"):
        settings.allow_only(f"rope.scaling.yarn_{option}")
    context = settings.size("context_length")
    return scaling | {
        "ext_factor": 1.0,
        "n_ctx_orig": settings.size("rope.scaling.original_context_length", context),
        "beta_fast": settings.positive("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": settings.positive("rope.scaling.yarn_beta_slow", 1.0),
    }


class Qkv:
    """The projections to queries, keys and values, which a file may have as one matrix."""

    def __init__(
        self, file: Loader, name: str, width: int, query_width: int, kv_width: int
    ) -> None:
        self.widths = (query_width, kv_width, kv_width)
        is_fused = f"{name}_qkv.weight" in file
        outputs = {"qkv": sum(self.widths)} if is_fused else dict(zip("qkv", self.widths))
        self.parts = [Linear(file, f"{name}_{part}", width, n) for part, n in outputs.items()]

    def __call__(self, x: Tensor) -> list[Tensor]:
        parts = [part(x) for part in self.parts]
        return split(parts[0], *self.widths) if len(parts) == 1 else parts


class Attention:
    """Grouped-query attention with RoPE and a KV cache."""

    query_parts = 1  # how many vectors the query projection gives for each head

    def __init__(self, file: Loader, name: str, sizes: Sizes, rope: Rope) -> None:
        query_width, kv_width = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
        self.head_size = sizes.head_size
        self.rope = rope
        self.qkv = Qkv(file, name, sizes.width, self.query_parts * query_width, kv_width)
        self.output = Linear(file, f"{name}_output", query_width, sizes.width)
        self.keys = file.cache(f"{name}_keys", kv_width)
        self.values = file.cache(f"{name}_values", kv_width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = (split_heads(each, self.head_size) for each in self.qkv(x))
        q, k = self.rope(q, batch.positions), self.rope(k, batch.positions)
        return self.output(merge_heads(batch.attend(self.keys, self.values, q, k, v)))


@dataclass(frozen=True)
class Layer:
    mixer_norm: RmsNorm
    mixer: Callable[[Tensor, Batch], Tensor]  # attention, or whatever else looks at other tokens
    feed_forward_norm: RmsNorm
    feed_forward: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x), batch)
        return x + self.feed_forward(self.feed_forward_norm(x))


def decoder(
    file: Loader,
    layer: Callable[[int], Layer],
    width: int,
    eps: float,
    mtp_layer: Callable[[int], Layer] | None = None,
) -> Network:
    """An embedding, `layer(index)` for each block, and a head that may be tied.

    `mtp_layer` builds the block of an MTP head. Of several such blocks, the first does all drafts.
    """
    refuse_variants(file)
    embedding = Embedding(file, width)
    layers = [layer(index) for index in range(_count_layers(file))]
    norm = RmsNorm(file, "output_norm", width, eps)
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
    )


def refuse_variants(file: Loader) -> None:
    settings = file.settings
    for key, values in _NEUTRAL.items():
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
