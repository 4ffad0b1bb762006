"""Folders as transformers saves them, translated to GGUF's names and settings."""

import re
from pathlib import Path

from ggpy.errors import FileError
from ggpy.formats import kimi_linear, llama, qwen35, rwkv_folder
from ggpy.formats.files import read_json
from ggpy.formats.settings import Settings
from ggpy.llm.checkpoint import translation, weight_files
from ggpy.llm.checkpoint.base import Checkpoint

CONFIG, ADAPTER = "config.json", "adapter_config.json"

_FAMILIES = {
    model_type: family
    for family in (kimi_linear, llama, qwen35, rwkv_folder)
    for model_type in family.ARCHITECTURES
}
# Settings that no translation honours, with the values that leave a model as it is.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "per_layer_config": ({},),
    "alibi": (False,),
    "clip_qkv": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "quantization": (),  # mlx-lm's
    "compression_config": (),
    "quantization_config": (),
}
_NOT_CAUSAL = re.compile(
    r"For(?!CausalLM|ConditionalGeneration)[A-Z]|Bi(directional|Model)|Encoder"
)


def read_config(folder: Path) -> Settings:
    """The folder's settings, if ggpy can run what they describe. It needs no weights for this."""
    if (folder / ADAPTER).exists():
        raise FileError(
            f"{folder / ADAPTER}: ggpy cannot apply an adapter; merge it into its base model "
            "(PEFT's merge_and_unload, or mlx_lm.fuse), or move this file away to run without it"
        )
    path = folder / CONFIG
    if not path.exists():
        raise FileError(f"{folder}: no config.json here; for GGUF or rwkv.cpp, name the file")
    config = Settings(path, read_json(path))
    config.allow_only("quantization_config")
    if config.get("model_type", str) in _FAMILIES:
        _check_variant(config)
        _check_variant(translation.section(config, "text_config"))
    return config


def _check_variant(config: Settings) -> None:
    for key, values in _NEUTRAL.items():
        config.allow_only(key, *values)
    classes = config.get("architectures", list, [])
    if classes and all(_NOT_CAUSAL.search(str(name)) for name in classes):
        raise config.error("architectures", "ggpy runs only causal language models")


def architecture(config: Settings) -> str:
    """GGUF's name for the model's type."""
    model_type = config.get("model_type", str)
    family = _FAMILIES.get(model_type)
    return family.ARCHITECTURES[model_type] if family else model_type


def read(folder: Path, weights: Path | None = None) -> Checkpoint:
    """An architecture with no translation keeps the names and settings of its files."""
    config = read_config(folder)
    checkpoint = Checkpoint(
        folder,
        config.get("model_type", str),
        config,
        weight_files.read(weight_files.find(folder, config, weights)),
        stop_tokens=_stop_tokens(folder, config),
        tokenizer_folder=folder,
    )
    family = _FAMILIES.get(checkpoint.architecture)
    return family.translate(checkpoint) if family else checkpoint


def _stop_tokens(folder: Path, config: Settings) -> frozenset[int]:
    path = folder / "generation_config.json"
    tokens = []
    generation = Settings(path, read_json(path) if path.exists() else {})
    for settings in (config, translation.section(config, "text_config"), generation):
        if "eos_token_id" in settings:
            value = settings.values[f"{settings.prefix}eos_token_id"]
            tokens += value if isinstance(value, list) else [value]
            if any(type(token) is not int for token in tokens):
                raise settings.error("eos_token_id", "expected an integer or a list of them")
    return frozenset(tokens)
