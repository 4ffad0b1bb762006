"""Rotary position embedding, with the scaling that a file's settings ask for."""

import math
from typing import Any

import numpy as np

import ggpy as gg
from ggpy import Tensor
from ggpy.formats.settings import Settings
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.loader import Loader

_FACTORS = "rope_freqs.weight"
LONG_FACTORS, _SHORT_FACTORS = "rope_factors_long.weight", "rope_factors_short.weight"
LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_OLLAMA_YARN = {"beta_fast": (32,), "beta_slow": (1,), "mscale_all_dim": (0,)}


class Rope:
    """`options` are the keywords of `gg.rope`."""

    short_context: int | None = None  # see `Network`

    def __init__(self, size: int, mode: str, **options: Any) -> None:
        self.size, self.mode, self.options = size, mode, options

    @classmethod
    def read(cls, file: Loader, head_size: int, mode: str, truncates: bool = True) -> "Rope":
        """`truncates` says whether YaRN's ramp ends at whole pairs, unless the file does."""
        settings = file.settings
        size = rotated_size(settings, "rope.dimension_count", head_size)
        options = {"freq_base": settings.positive("rope.freq_base", 10000.0)}
        options |= _scaling(settings)
        if "ext_factor" in options:
            settings.allow_only(LOG_MULTIPLIER)
        settings.allow_only("rope.scaling.attn_factor", 1)
        if _FACTORS in file:
            return cls(size, mode, **options, factors=file.vector(_FACTORS, size // 2))
        if "ext_factor" in options and not settings.get("rope.scaling.truncate", bool, truncates):
            options = _untruncated_yarn(settings, size, options)
        return cls(size, mode, **options)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return gg.rope(x, batch.positions, self.size, self.mode, **self.options)


class LongRope(Rope):
    """All the tokens of a sequence take the long factors once it passes the original context."""

    short_context: int

    def __init__(self, file: Loader, head_size: int, mode: str) -> None:
        settings = file.settings
        settings.allow_only("rope.scaling.type", "none", "longrope")
        size = rotated_size(settings, "rope.dimension_count", head_size)
        base = settings.positive("rope.freq_base", 10000.0)
        gain = settings.positive("rope.scaling.attn_factor", 1.0)
        super().__init__(size, mode, freq_base=base, attn_factor=gain)
        self.short_context = settings.size("rope.scaling.original_context_length")
        self.factors = [file.vector(name, size // 2) for name in (LONG_FACTORS, _SHORT_FACTORS)]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        long, short = (
            gg.rope(x, batch.positions, self.size, self.mode, factors=factors, **self.options)
            for factors in self.factors
        )
        return gg.where(batch.is_long(self.short_context)[..., None, None], long, short)


def rope_and_score_gain(settings: Settings, head_size: int) -> tuple[Rope, float]:
    """Latent attention's RoPE, whose YaRN scales all of a score and not only its rotated part."""
    settings.allow_only("rope.scaling.attn_factor", 1)
    size = rotated_size(settings, "rope.dimension_count", head_size)
    options = {"freq_base": settings.positive("rope.freq_base", 10000.0)} | _scaling(settings)
    if "ext_factor" not in options:
        settings.allow_only(LOG_MULTIPLIER, 0)
        return Rope(size, "normal", **options), 1.0
    stretch = -math.log(options["freq_scale"])
    if stretch < 0:
        raise settings.error("rope.scaling.factor", "YaRN needs 1 or more")
    rope = Rope(size, "normal", **options, attn_factor=1 / (1 + 0.1 * stretch))
    return rope, (1 + settings.positive(LOG_MULTIPLIER) * stretch) ** 2


def rotated_size(settings: Settings, key: str, head_size: int) -> int:
    size = settings.size(key, head_size)
    if size % 2 or size > head_size:
        raise settings.error(key, f"expected even, and {head_size} at most")
    return size


def _scaling(settings: Settings) -> dict[str, Any]:
    settings.allow_only("rope.scaling.type", "none", "linear", "yarn")
    kind = settings.get("rope.scaling.type", str, "linear")
    # Older files have the second name, and a factor of 0 means none.
    key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    if kind == "none" or not settings.get(key, float, 0):
        return {}
    scaling = {"freq_scale": 1 / settings.positive(key)}
    if kind == "linear":
        return scaling
    for option in ("ext_factor", "attn_factor"):
        settings.allow_only(f"rope.scaling.yarn_{option}")
    for option, values in _OLLAMA_YARN.items():
        settings.allow_only(f"rope.scaling.{option}", *values)
    context = settings.size("context_length")
    return scaling | {
        "ext_factor": 1.0,
        "n_ctx_orig": settings.size("rope.scaling.original_context_length", context),
        "beta_fast": settings.positive("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": settings.positive("rope.scaling.yarn_beta_slow", 1.0),
    }


def _untruncated_yarn(settings: Settings, size: int, yarn: dict[str, Any]) -> dict[str, Any]:
    """`gg.rope` rounds the ends of the ramp as ggml does, so this ramp is given as factors."""
    base, scale = yarn["freq_base"], yarn["freq_scale"]
    if base <= 1:
        raise settings.error("rope.freq_base", "YaRN needs more than 1")
    low, high = (
        size * math.log(yarn["n_ctx_orig"] / (2 * math.pi * yarn[turns])) / (2 * math.log(base))
        for turns in ("beta_fast", "beta_slow")
    )
    low, high = max(low, 0), min(high, size - 1)
    ramp = np.clip((np.arange(size // 2) - low) / max(high - low, 0.001), 0, 1)
    factors = gg.const(1 / (1 - ramp + ramp * scale))
    return {"freq_base": base, "factors": factors, "attn_factor": 1 - 0.1 * math.log(scale)}
