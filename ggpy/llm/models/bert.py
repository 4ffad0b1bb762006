"""BERT: a post-norm encoder with learned positions. With a classifier, it is a cross-encoder."""

import logging
from typing import Any

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.checkpoint import pooling, translation
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.translation import Translation
from ggpy.llm.layers.architecture import Architecture, Weights, warn_of_ignored
from ggpy.llm.layers.attention import Qkv, Sizes
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Embedding, LayerNorm, Linear, merge_heads, split_heads
from ggpy.llm.layers.decoder import refuse_variants
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network
from ggpy.llm.layers.whole_texts import WholeTexts

_log = logging.getLogger("ggpy.convert")

_ACTIVATIONS = {
    "gelu": gg.gelu_erf,
    "gelu_new": gg.gelu,
    "gelu_pytorch_tanh": gg.gelu,
    "relu": gg.relu,
}


def _norm(file: Loader, name: str, width: int) -> LayerNorm:
    return LayerNorm(file, name, width, eps=file.settings.positive("attention.layer_norm_epsilon"))


class Places:
    """Adds each token's position and segment to its embedding."""

    def __init__(self, file: Loader, context: int, width: int) -> None:
        self.positions = file.matrix("position_embd.weight", context, width)
        self.segments = file.matrix("token_types.weight", None, width)
        self.norm = _norm(file, "token_embd_norm", width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert isinstance(batch, WholeTexts)
        x = x + gg.get_rows(self.segments, batch.segments)
        return self.norm(x + gg.get_rows(self.positions, batch.positions))


class Block:
    def __init__(self, file: Loader, name: str, sizes: Sizes) -> None:
        width, self.head_size = sizes.width, sizes.head_size
        inner = sizes.heads * sizes.head_size
        self.qkv = Qkv(file, f"{name}.attn", width, inner, inner)
        self.output = Linear(file, f"{name}.attn_output", inner, width)
        self.attention_norm = _norm(file, f"{name}.attn_output_norm", width)
        self.up = Linear(file, f"{name}.ffn_up", width, None)
        self.down = Linear(file, f"{name}.ffn_down", self.up.outputs, width)
        self.activation = _ACTIVATIONS[file.settings.get("hidden_activation", str, "gelu")]
        self.output_norm = _norm(file, f"{name}.layer_output_norm", width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert isinstance(batch, WholeTexts)
        q, k, v = (split_heads(each, self.head_size) for each in self.qkv(x))
        x = self.attention_norm(x + self.output(merge_heads(batch.attend_to_all(q, k, v))))
        return self.output_norm(x + self.down(self.activation(self.up(x))))


class Classifier:
    def __init__(self, file: Loader, width: int) -> None:
        self.pooler = Linear(file, "cls", width, width)
        self.output = Linear(file, "cls.output", width, None)
        self.has_sigmoid = file.settings.get("classifier.sigmoid", bool, False)

    def __call__(self, x: Tensor) -> Tensor:
        scores = self.output(gg.tanh(self.pooler(x)))
        return gg.sigmoid(scores) if self.has_sigmoid else scores


def build(file: Loader) -> Network:
    settings, sizes = file.settings, Sizes(file.settings)
    refuse_variants(file, ["attention.causal", "hidden_activation", pooling.TYPE])
    settings.allow_only("attention.causal", False)
    settings.allow_only("hidden_activation", *_ACTIVATIONS)
    if not pooling.is_pooled(settings):
        raise gg.FileError(
            f"{settings.path}: this encoder's files name no pooling; "
            'give "mean" or "cls", as it was trained, with --pooling or pooling='
        )
    context = settings.size("context_length")
    if (file.context or 0) > context:
        raise gg.Error(f"context: the model has only {context} positions, not {file.context}")
    embedding, places = Embedding(file, sizes.width), Places(file, context, sizes.width)
    blocks = [Block(file, f"blk.{x}", sizes) for x in range(settings.size("block_count"))]
    ranks = settings.get(pooling.TYPE, int) == pooling.RANK
    head = Classifier(file, sizes.width) if ranks else lambda x: x
    return Network(embedding.vocabulary, embedding, [places, *blocks], head, context, hidden=head)


_RULES = [(r"^bert\.", ""), (r"\.gamma$", ".weight"), (r"\.beta$", ".bias")]
_EMBEDDINGS = {
    "token_embd": "word_embeddings",
    "position_embd": "position_embeddings",
    "token_types": "token_type_embeddings",
    "token_embd_norm": "LayerNorm",
}
_BLOCK = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}


def from_transformers(checkpoint: Checkpoint) -> Checkpoint:
    config, folder = checkpoint.settings, checkpoint.path
    config.allow_only("position_embedding_type", "absolute")
    config.allow_only("is_decoder", False)
    config.allow_only("hidden_act", *_ACTIVATIONS)
    settings = pooling.text_settings(folder) | {
        "vocab_size": config.size("vocab_size"),
        "context_length": config.size("max_position_embeddings", 512),
        "block_count": translation.count_layers(config, checkpoint.tensors),
        "embedding_length": config.size("hidden_size"),
        "hidden_activation": config.get("hidden_act", str, "gelu"),
        "attention.head_count": config.size("num_attention_heads"),
        "attention.layer_norm_epsilon": config.positive("layer_norm_eps", 1e-12),
    }
    mapping = Translation(folder, translation.renamed(checkpoint.tensors, _RULES))
    for name, own in _EMBEDDINGS.items():
        mapping.linear(name, f"embeddings.{own}")
    for index in range(config.size("num_hidden_layers")):
        for name, own in _BLOCK.items():
            mapping.linear(f"blk.{index}.{name}", f"encoder.layer.{index}.{own}")
    if "BertForSequenceClassification" in config.get("architectures", list, []):
        mapping.linear("cls", "pooler.dense")
        mapping.linear("cls.output", "classifier")
        labels = mapping.tensors["cls.output.weight"].shape[:1]
        settings["classifier.sigmoid"] = pooling.scores_with_sigmoid(folder, config, sum(labels))
        settings[pooling.TYPE] = pooling.RANK
    tensors = mapping.finish("pooler.", "cls.", "embeddings.position_ids")  # cls. is pre-training's
    return checkpoint.translated(settings, tensors)


def from_gguf(checkpoint: Checkpoint) -> Checkpoint:
    if "cls.output.weight" not in checkpoint.tensors:
        return checkpoint
    if "cls.weight" not in checkpoint.tensors:
        raise gg.FileError(
            f"{checkpoint.path}: the classifier lacks its pooler, cls.weight, so its scores would "
            "be wrong; load the model's transformers folder"
        )
    return checkpoint.with_settings({pooling.TYPE: pooling.RANK})


def export(checkpoint: Checkpoint, weights: Weights) -> dict[str, Any]:
    warn_of_ignored(checkpoint, {"hidden_activation": "gelu", "classifier.sigmoid": False})
    settings: dict[str, Any] = {
        "attention.causal": False,
        "feed_forward_length": weights["blk.0.ffn_up.weight"].stored.shape[0],
        "tokenizer.ggml.token_type_count": weights["token_types.weight"].stored.shape[0],
    }
    if (head := weights.get("cls.output.weight")) and not checkpoint.is_gguf:
        _log.warning("llama.cpp does not tell a query from its document, so its scores will differ")
        settings["classifier.output_labels"] = [f"LABEL_{x}" for x in range(head.stored.shape[0])]
    return settings


ARCHITECTURES = [
    Architecture(
        "bert",
        build,
        model_types=("bert",),
        honoured=("architectures",),
        from_transformers=from_transformers,
        from_gguf=from_gguf,
        export=export,
        f32_matrices=("position_embd.weight", "token_types.weight"),
    )
]
