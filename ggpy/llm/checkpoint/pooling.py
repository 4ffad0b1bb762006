"""How a model pools its tokens into one row: GGUF's settings, from sentence-transformers' files."""

import json
from pathlib import Path
from typing import Any

from ggpy.errors import FileError
from ggpy.formats.files import read_json, read_json_text
from ggpy.formats.settings import Settings

TYPE = "pooling_type"
MEAN, CLS, LAST, RANK = 1, 2, 3, 4
UNPOOLED = (0, -1, 2**32 - 1)
BY_NAME = {"mean": MEAN, "cls": CLS, "last": LAST}
# ggpy's own settings
NORMALIZE, MOST_TOKENS, PROMPT = "pooling.normalize", "pooling.max_tokens", "pooling.prompt"
LOWERCASE = "pooling.lowercase"

_MODULES = "modules.json"
_TRANSFORMER, _MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
FILES = [_MODULES, _TRANSFORMER, _MODEL, "*_Pooling/config.json"]
_MODES = {"mean": MEAN, "mean_tokens": MEAN, "cls": CLS, "cls_token": CLS, "lasttoken": LAST}


def is_pooled(settings: Settings) -> bool:
    return settings.get(TYPE, int, 0) not in UNPOOLED


def of_folder(folder: Path) -> dict[str, Any]:
    """Empty, unless sentence-transformers saved an embedding model here."""
    modules = _modules(folder)
    kinds = [x.get("type", str).rpartition(".")[2] for x in modules]
    if kinds in ([], ["Transformer"]):
        return {}
    if kinds[:2] != ["Transformer", "Pooling"] or kinds[2:] not in ([], ["Normalize"]):
        raise FileError(
            f"{folder / _MODULES}: ggpy runs the modules Transformer, Pooling and Normalize, "
            f"and this model has {', '.join(kinds)[:200]}"
        )
    place = modules[1].get("path", str)
    if Path(place).name != place or place == "..":
        raise modules[1].error("path", "expected the name of a folder beside this file")
    pooling = Settings(path := folder / place / "config.json", read_json(path))
    pooling.allow_only("include_prompt", True)
    settings: dict[str, Any] = {TYPE: _mode(pooling), NORMALIZE: "Normalize" in kinds}
    model = _optional(folder / _MODEL)
    if "default_prompt_name" in model:
        settings[PROMPT] = model.section("prompts").get(model.get("default_prompt_name", str), str)
    return settings | text_settings(folder)


def text_settings(folder: Path) -> dict[str, Any]:
    """The most tokens of a text, and whether it is put in lower case."""
    own = _optional(folder / _TRANSFORMER)
    casing = {LOWERCASE: True} if own.get("do_lower_case", bool, False) else {}
    if "max_seq_length" in own:
        return casing | {MOST_TOKENS: own.size("max_seq_length")}
    length = _optional(folder / "tokenizer_config.json").values.get("model_max_length")
    return casing | ({MOST_TOKENS: length} if type(length) is int and 0 < length < 2**31 else {})


def scores_with_sigmoid(folder: Path, config: Settings, labels: int) -> bool:
    """A cross-encoder's activation, which three generations of files name in three places."""
    for settings, key in (
        (_optional(folder / _MODEL), "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ):
        if key in settings:
            name = settings.get(key, str).rpartition(".")[2]
            if name not in ("Sigmoid", "Identity"):
                raise settings.error(key, "ggpy supports only Sigmoid or Identity")
            return name == "Sigmoid"
    return labels == 1


def _mode(pooling: Settings) -> int:
    key, flag = "pooling_mode", "pooling_mode_"
    flags = [x.removeprefix(flag) for x, on in pooling.values.items() if x.startswith(flag) and on]
    named = pooling.values.get(key) or flags
    modes = list(map(str, named if isinstance(named, list) else [named]))
    if len(modes) != 1 or modes[0] not in _MODES:
        found = " and ".join(modes)[:200] or "none"
        raise FileError(f"{pooling.path}: ggpy pools by mean, cls or lasttoken, not by {found}")
    return _MODES[modes[0]]


def _modules(folder: Path) -> list[Settings]:
    path = folder / _MODULES
    try:
        modules = json.loads(read_json_text(path)) if path.exists() else []
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(modules, list) or not all(isinstance(x, dict) for x in modules):
        raise FileError(f"{path}: expected a list of objects")
    return [Settings(path, x) for x in modules]


def _optional(path: Path) -> Settings:
    return Settings(path, read_json(path) if path.exists() else {})
