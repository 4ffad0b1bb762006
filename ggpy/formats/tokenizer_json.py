"""A tokenizer.json and the files beside it, translated to GGUF's vocabulary."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from ggpy.errors import FileError
from ggpy.formats import pretokenizers
from ggpy.formats.files import read_json, read_text
from ggpy.formats.vocabulary import BYTE_TOKEN, SPACE, Kind, Vocabulary

_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_MOST_TOKENS = 2_000_000
_LARGE_NUMBER = re.compile(r":\s*(?:\d{7}|[\d.]+[eE])")
SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half a pair
_SPACE_RULE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREFIX_RULE = {"type": "Prepend", "prepend": SPACE}


class Config(NamedTuple):
    """tokenizer_config.json, with the template of chat_template.jinja if there is one."""

    values: dict[str, Any]
    special_tokens: dict[str, str]  # bos_token and the like
    template: str | None
    template_path: Path

    def roles(self, tokens: list[str]) -> dict[str, int]:
        texts = {role: self.special_tokens.get(key) for role, key in _ROLES.items()}
        return {role: tokens.index(text) for role, text in texts.items() if text and text in tokens}


def read_config(folder: Path) -> Config:
    path = folder / "tokenizer_config.json"
    values = read_json(path) if path.exists() else {}
    texts = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in values.items()
        if key.endswith("_token")
    }
    special_tokens = {key: text for key, text in texts.items() if isinstance(text, str)}
    if SURROGATE.search("".join(special_tokens.values())):
        raise FileError(f"{path}: a special token is not valid Unicode")
    if (own_file := folder / "chat_template.jinja").exists():
        return Config(values, special_tokens, read_text(own_file), own_file)
    template = values.get("chat_template")
    for entry in template if isinstance(template, list) else []:
        if isinstance(entry, dict) and entry.get("name") == "default":
            template = entry.get("template")
    if not isinstance(template, str | None):
        raise FileError(f"{path}: chat_template is not text, and names no default")
    if SURROGATE.search(template or ""):
        raise FileError(f"{path}: chat_template is not valid Unicode")
    return Config(values, special_tokens, template, path)


def checked_text(path: Path) -> str:
    """For the `tokenizers` library, which allocates by the largest id, and aborts if it cannot."""
    text = read_text(path)
    if _LARGE_NUMBER.search(text):  # parsing every file twice would delay the first token
        try:
            description = json.loads(text)
            vocabulary = description["model"]["vocab"]
            ids = [added["id"] for added in description.get("added_tokens") or []]
            largest = max([0, *ids, *(vocabulary.values() if isinstance(vocabulary, dict) else ())])
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise FileError(f"{path}: not a usable tokenizer: {error!r}") from error
        if largest >= _MOST_TOKENS:
            raise FileError(f"{path}: it has the token id {largest}; ids end at {_MOST_TOKENS:,}")
    return text


def read(path: Path) -> Vocabulary:
    description, config = read_json(path), read_config(path.parent)
    try:
        return _translate(path, description, config)
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        raise FileError(f"{path}: not a usable tokenizer: {error!r}") from error


def _translate(path: Path, description: dict[str, Any], config: Config) -> Vocabulary:
    model = description["model"]
    if model.get("type", "BPE") != "BPE":
        raise _refusal(path, "model", model["type"])
    for option in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise _refusal(path, option, model[option])
    tokens, kinds = _tokens(path, description)
    around = _added_around(path, description)
    common = Vocabulary(
        path,
        "gpt2",
        tokens,
        kinds,
        config.roles(tokens) | around,
        add_bos="bos" in around,
        add_eos="eos" in around,
        chat_template=config.template,
    )
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    normalizers = _steps(description.get("normalizer"), "normalizers")
    splitters = _steps(description.get("pre_tokenizer"), "pretokenizers")
    if model.get("byte_fallback") and not any(step["type"] == "ByteLevel" for step in splitters):
        return _sentencepiece(common, merges, normalizers + splitters)
    for step in normalizers:
        if step["type"] != "NFC":  # llama.cpp drops this one, as nearly all text is composed
            raise _refusal(path, "normalizer", step)
    patterns = [pattern for step in splitters for pattern in _patterns(path, step)]
    pre = pretokenizers.identify(patterns, bool(model.get("ignore_merges")))
    if pre is None or not any(step["type"] == "ByteLevel" for step in splitters):
        raise _refusal(path, "pre-tokenizer", splitters)
    return dataclasses.replace(common, pre=pre, merges=[" ".join(pair) for pair in merges])


def _tokens(path: Path, description: dict[str, Any]) -> tuple[list[str], list[int]]:
    entries = {token: (text, Kind.NORMAL) for text, token in description["model"]["vocab"].items()}
    for added in description.get("added_tokens") or []:
        text = added["content"]
        is_control = added.get("special") or (text.startswith("<|") and text.endswith("|>"))
        entries[added["id"]] = (text, Kind.CONTROL if is_control else Kind.USER_DEFINED)
    return number_tokens(path, entries)


def number_tokens(path: Path, entries: dict[int, tuple[str, Kind]]) -> tuple[list[str], list[int]]:
    """Texts and kinds in the order of their ids, with unused tokens in the gaps."""
    if not entries or min(entries) < 0 or max(entries) > 2 * len(entries) + 4096:
        raise FileError(f"{path}: expected tokens that are numbered from 0 up")
    rows = [entries.get(token, (f"[PAD{token}]", Kind.UNUSED)) for token in range(max(entries) + 1)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _steps(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for part in component[key] for step in _steps(part, key)]


def _added_around(path: Path, description: dict[str, Any]) -> dict[str, int]:
    """The tokens that lead and follow every text, as "bos" and "eos"."""
    around: dict[str, int] = {}
    for step in _steps(description.get("post_processor"), "processors"):
        if step["type"] == "ByteLevel":  # only moves offsets
            continue
        if step["type"] != "TemplateProcessing":
            raise _refusal(path, "post-processor", step)
        role = "bos"
        for part in step["single"]:
            if "Sequence" in part:
                role = "eos"
                continue
            ids = step["special_tokens"][part["SpecialToken"]["id"]]["ids"]
            if role in around or len(ids) != 1:
                raise _refusal(path, "post-processor", step["single"])
            around[role] = ids[0]
    return around


def _patterns(path: Path, step: dict[str, Any]) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [pretokenizers.GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [pretokenizers.DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}:
            if (behavior, step.get("invert", False)) in [("Isolated", False), ("Removed", True)]:
                return [pattern]
    raise _refusal(path, "pre-tokenizer", step)


def _sentencepiece(
    common: Vocabulary, merges: list[list[str]], steps: list[dict[str, Any]]
) -> Vocabulary:
    has_prefix = False
    for step in steps:
        if step["type"] == "Metaspace" and step["replacement"] == SPACE:
            has_prefix = step.get("prepend_scheme") != "never" and step.get(
                "add_prefix_space", True
            )
        elif step == _PREFIX_RULE:
            has_prefix = True
        elif step != _SPACE_RULE:
            raise _refusal(common.path, "normalizer or pre-tokenizer", step)
    # The piece with the best score is merged first, so a piece's first merge gives its score.
    ranks: dict[str, int] = {}
    for pair in merges:
        ranks.setdefault("".join(pair), len(ranks))
    return dataclasses.replace(
        common,
        model="llama",
        kinds=[
            Kind.BYTE if BYTE_TOKEN.fullmatch(text) else kind
            for text, kind in zip(common.tokens, common.kinds)
        ],
        scores=[-float(ranks.get(text, len(ranks))) for text in common.tokens],
        add_space_prefix=has_prefix,
    )


def _refusal(path: Path, part: str, value: object) -> FileError:
    return FileError(f"{path}: ggpy knows no GGUF form of this {part}: {json.dumps(value)[:300]}")
