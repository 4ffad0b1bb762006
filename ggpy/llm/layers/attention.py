"""Grouped-query attention with a KV cache, over all earlier tokens or a sliding window of them."""

from ggpy import Tensor
from ggpy.formats.settings import Settings
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Linear, RmsNorm, merge_heads, split, split_heads
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.rope import Rope

WINDOW, WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


class Sizes:
    """The sizes of a decoder's attention. Give `layer` if its KV heads may differ by layer."""

    def __init__(self, settings: Settings, layer: int | None = None, suffix: str = "") -> None:
        self.width = settings.size("embedding_length")
        self.heads = settings.size("attention.head_count")
        key = "attention.head_count_kv"
        self.kv_heads = settings.size(key, self.heads, layer)
        if self.heads % self.kv_heads:
            raise settings.error(key, f"it must divide the {self.heads} heads")
        self.head_size = settings.size(f"attention.key_length{suffix}", self.width // self.heads)
        settings.allow_only(f"attention.value_length{suffix}", self.head_size)


def window_of(settings: Settings, layer: int, period: int = 0) -> int | None:
    """A layer's sliding window. The last layer of each `period` has none; with 0, all have one."""
    if not settings.get(WINDOW, int, 0):
        return None
    if isinstance(settings.values.get(settings.prefix + WINDOW_PATTERN), list):
        slides = bool(settings.of_layer(WINDOW_PATTERN, layer))
    else:
        period = settings.get(WINDOW_PATTERN, int, period)
        slides = not period or (layer + 1) % period != 0
    return min(settings.size(WINDOW), 2**30) if slides else None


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
    query_parts = 1  # how many vectors the query projection gives for each head
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_size)
    sinks: Tensor | None = None

    def __init__(
        self, file: Loader, name: str, sizes: Sizes, rope: Rope | None, window: int | None = None
    ) -> None:
        query_width, kv_width = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
        self.head_size = sizes.head_size
        self.rope = rope
        self.qkv = Qkv(file, name, sizes.width, self.query_parts * query_width, kv_width)
        self.output = Linear(file, f"{name}_output", query_width, sizes.width)
        self.keys = file.cache(f"{name}_keys", kv_width, window)
        self.values = file.cache(f"{name}_values", kv_width, window)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.heads(x)
        return self.output(merge_heads(self.attend(q, k, v, batch)))

    def heads(self, x: Tensor) -> list[Tensor]:
        return [split_heads(each, self.head_size) for each in self.qkv(x)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        if self.rope:
            q, k = self.rope(q, batch), self.rope(k, batch)
        return batch.attend(self.keys, self.values, q, k, v, scale=self.scale, sinks=self.sinks)


class QkNormAttention(Attention):
    """With an RMS norm of each head's query and key, before RoPE."""

    def __init__(
        self, file: Loader, name: str, sizes: Sizes, rope: Rope, window: int | None = None
    ) -> None:
        super().__init__(file, name, sizes, rope, window)
        self.query_norm = RmsNorm(file, f"{name}_q_norm", sizes.head_size)
        self.key_norm = RmsNorm(file, f"{name}_k_norm", sizes.head_size)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        return super().attend(self.query_norm(q), self.key_norm(k), v, batch)
