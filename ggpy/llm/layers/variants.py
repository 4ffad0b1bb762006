"""GGUF's settings that would change the mathematics of any built-in model, and are refused."""

from ggpy.formats.settings import Settings
from ggpy.llm.layers.loader import Loader

# Each with the values that leave a model as it is. For a scale, 0 means none.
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


def refuse_variants(file: Loader) -> None:
    settings = file.settings
    for key, values in _NEUTRAL.items():
        settings.allow_only(key, *values)
    for key in _BY_LAYER:
        settings.allow_only(key, 0, [0] * min(settings.size("block_count"), 4096))
    # These weights were rotated, and need their inputs rotated to match.
    Settings(settings.path, settings.values).allow_only("prism.hadamard.version")
