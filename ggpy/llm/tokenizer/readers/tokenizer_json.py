"""Reads a tokenizer.json: as text for the `tokenizers` library, or as a `Vocabulary`."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ggpy.errors import FileError
from ggpy.formats.files import read_json_text
from ggpy.llm.tokenizer import pretokenizers
from ggpy.llm.tokenizer.readers.tokenizer_config import AddedToken, Config, added_token, read_config
from ggpy.llm.tokenizer.vocabulary import (
    BERT_CLEANING,
    BYTE_TOKEN,
    SPACE,
    Kind,
    Vocabulary,
    looks_like_control,
)

_MOST_TOKENS = 2_000_000
_LARGE_NUMBER = re.compile(r":\s*(?:\d{7}|[\d.]+[eE])")
_ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*(?=\[|null)')
_SPACE_RULE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_SPACE_SPLIT = {"type": "Split", "pattern": {"String": " "}}  # after that rule, it finds none
_PREFIX_RULE = {"type": "Prepend", "prepend": SPACE}


@contextlib.contextmanager
def _parsing(path: Path) -> Iterator[None]:
    """Turns what JSON of the wrong structure raises into an error that names the file."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise FileError(f"{path}: not a usable tokenizer: {error!r}") from error


def checked_text(path: Path) -> str:
    """The file's text. Huge ids are refused, as `tokenizers` aborts if it cannot allocate them."""
    text = read_json_text(path)
    if _LARGE_NUMBER.search(text):  # parsing every file twice would delay the first token
        with _parsing(path):
            description = json.loads(text)
            vocabulary = description["model"]["vocab"]
            ids = [added["id"] for added in description.get("added_tokens") or []]
            largest = max([0, *ids, *(vocabulary.values() if isinstance(vocabulary, dict) else ())])
        if largest >= _MOST_TOKENS:
            raise FileError(f"{path}: it has the token id {largest}; ids end at {_MOST_TOKENS:,}")
    return text


def added_tokens(path: Path, text: str) -> tuple[list[AddedToken], int, int]:
    """The added tokens, and the start and end of their list in `text`. Nothing else is parsed."""
    if (key := _ADDED_TOKENS.search(text)) is None:
        return [], 0, 0
    with _parsing(path):
        entries, end = json.JSONDecoder().raw_decode(text, key.end())
        return [added_token(each, id=each["id"]) for each in entries or []], key.end(), end


def with_added_tokens(path: Path, text: str, config: Config) -> str:
    """A tokenizer.json's text, with the tokens that only the files beside it name.

    As in transformers, each has its id in the vocabulary, or else the next that is free.
    """
    own, start, end = added_tokens(path, text)
    tokens = {each["content"]: each for each in own}
    for each in config.listed:
        known = tokens.get(each["content"])
        if known is None or config.lists_flags:
            tokens[each["content"]] = each | {"id": known["id"] if known else None}
    for each in config.named:
        tokens.setdefault(each["content"], each | {"id": None})
    tokens.pop("", None)
    if new := [each for each in tokens.values() if each["id"] is None]:
        with _parsing(path):
            description = json.loads(text)
            vocabulary = description["model"]["vocab"]
            if isinstance(vocabulary, list):
                vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
            free = max([-1, *vocabulary.values(), *(each["id"] for each in own)]) + 1
        for each in new:
            each["id"] = vocabulary.get(each["content"], free)
            free = max(free, each["id"] + 1)
        return json.dumps(description | {"added_tokens": list(tokens.values())})
    return text[:start] + json.dumps(list(tokens.values())) + text[end:] if tokens else text


def read(path: Path, rows: int | None = None, keeps_merges: bool = False) -> Vocabulary:
    """`rows` is the size of the model's embedding, if known. A config may name tokens beyond it.

    With `keeps_merges`, SentencePiece's tokens get the form "gemma4", which has no scores.
    """
    text, config = read_json_text(path), read_config(path.parent)
    with _parsing(path):
        description = json.loads(with_added_tokens(path, text, config))
        own = {each["content"] for each in added_tokens(path, text)[0]}
        description["added_tokens"] = [
            each
            for each in description.get("added_tokens") or []
            if rows is None or each["id"] < rows or each["content"] in own
        ]
        return _translate(path, description, config, keeps_merges)


def _translate(
    path: Path, description: dict[str, Any], config: Config, keeps_merges: bool
) -> Vocabulary:
    model = description["model"]
    if "max_input_chars_per_word" in model:  # early files do not name their model's type
        return _word_pieces(path, description)
    if model.get("type", "BPE") != "BPE":
        raise _refusal(path, "model", model["type"])
    for option in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise _refusal(path, option, model[option])
    tokens, kinds = _tokens(path, description)
    around = _added_around(path, description)
    added = {each["id"]: each["content"] for each in description["added_tokens"]}
    common = Vocabulary(
        path,
        "gpt2",
        tokens,
        kinds,
        add_bos="bos" in around,
        add_eos="eos" in around,
        **config.as_gguf(tokens, added, around),
    )
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    normalizers = _rules(description.get("normalizer"), "normalizers")
    splitters = _rules(description.get("pre_tokenizer"), "pretokenizers")
    others = [rule for rule in normalizers if rule["type"] != "NFC"]
    common = dataclasses.replace(common, nfc=others != normalizers)
    if model.get("byte_fallback") and not any(rule["type"] == "ByteLevel" for rule in splitters):
        scored = _sentencepiece(common, merges, others + splitters)
        if not keeps_merges or scored.add_space_prefix:
            return scored
        return dataclasses.replace(scored, model="gemma4", merges=list(map(" ".join, merges)))
    if others:
        raise _refusal(path, "normalizer", others[0])
    patterns = [pattern for rule in splitters for pattern in _patterns(path, rule)]
    pre = pretokenizers.identify(patterns, bool(model.get("ignore_merges")))
    if pre is None or not any(rule["type"] == "ByteLevel" for rule in splitters):
        raise _refusal(path, "pre-tokenizer", splitters)
    return dataclasses.replace(common, pre=pre, merges=[" ".join(pair) for pair in merges])


def _word_pieces(path: Path, description: dict[str, Any]) -> Vocabulary:
    """GGUF marks the pieces that start a word, where the library marks the others."""
    model, normalizer = description["model"], description["normalizer"] or {}
    if normalizer != normalizer | BERT_CLEANING:
        raise _refusal(path, "normalizer", normalizer)
    if description["pre_tokenizer"] != {"type": "BertPreTokenizer"}:
        raise _refusal(path, "pre-tokenizer", description["pre_tokenizer"])
    if (prefix := model["continuing_subword_prefix"]) != "##":
        raise _refusal(path, "continuing_subword_prefix", prefix)
    tokens, kinds = _tokens(path, description)
    around = _added_around(path, description)
    roles = {"unknown": tokens.index(model["unk_token"]), "seperator": around["eos"]} | around
    for token in roles.values():
        kinds[token] = Kind.CONTROL
    pieces = [
        text if kind != Kind.NORMAL else text[2:] if text.startswith("##") else SPACE + text
        for text, kind in zip(tokens, kinds)
    ]
    lowercase, strips = normalizer["lowercase"], normalizer.get("strip_accents")
    casing = {"lowercase": lowercase, "strip_accents": lowercase if strips is None else strips}
    return Vocabulary(path, "bert", pieces, kinds, roles, add_bos=True, add_eos=True, **casing)


def _tokens(path: Path, description: dict[str, Any]) -> tuple[list[str], list[int]]:
    entries = {token: (text, Kind.NORMAL) for text, token in description["model"]["vocab"].items()}
    entries |= {added["id"]: entry_of(added) for added in description["added_tokens"]}
    return number_tokens(path, entries)


def entry_of(added: AddedToken) -> tuple[str, Kind]:
    is_control = added["special"] or looks_like_control(added["content"])
    return added["content"], Kind.CONTROL if is_control else Kind.USER_DEFINED


def number_tokens(path: Path, entries: dict[int, tuple[str, Kind]]) -> tuple[list[str], list[int]]:
    """Texts and kinds in the order of their ids, with unused tokens in the gaps."""
    if not entries or min(entries) < 0 or max(entries) > 2 * len(entries) + 4096:
        raise FileError(f"{path}: expected tokens that are numbered from 0 up")
    rows = [entries.get(token, (f"[PAD{token}]", Kind.UNUSED)) for token in range(max(entries) + 1)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _rules(rule: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if rule is None:
        return []
    if rule["type"] != "Sequence":
        return [rule]
    return [each for part in rule[key] for each in _rules(part, key)]


def _added_around(path: Path, description: dict[str, Any]) -> dict[str, int]:
    """The tokens that lead and follow every text, as "bos" and "eos"."""
    around: dict[str, int] = {}
    for rule in _rules(description.get("post_processor"), "processors"):
        if rule["type"] == "ByteLevel":  # only moves offsets
            continue
        if rule["type"] == "BertProcessing":
            return {"bos": rule["cls"][1], "eos": rule["sep"][1]}
        if rule["type"] != "TemplateProcessing":
            raise _refusal(path, "post-processor", rule)
        role = "bos"
        for part in rule["single"]:
            if "Sequence" in part:
                role = "eos"
                continue
            ids = rule["special_tokens"][part["SpecialToken"]["id"]]["ids"]
            if role in around or len(ids) != 1:
                raise _refusal(path, "post-processor", rule["single"])
            around[role] = ids[0]
    return around


def _patterns(path: Path, rule: dict[str, Any]) -> list[str]:
    match rule:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [pretokenizers.GPT2] if rule.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [pretokenizers.DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}:
            if (behavior, rule.get("invert", False)) in [("Isolated", False), ("Removed", True)]:
                return [pattern]
    raise _refusal(path, "pre-tokenizer", rule)


def _sentencepiece(
    common: Vocabulary, merges: list[list[str]], rules: list[dict[str, Any]]
) -> Vocabulary:
    has_prefix = False
    for rule in rules:
        if rule["type"] == "Metaspace" and rule["replacement"] == SPACE:
            prepends = rule.get("prepend_scheme") != "never"
            has_prefix = prepends and rule.get("add_prefix_space", True)
        elif rule == _PREFIX_RULE:
            has_prefix = True
        elif rule != _SPACE_RULE and not (_SPACE_RULE in rules and rule == rule | _SPACE_SPLIT):
            raise _refusal(common.path, "normalizer or pre-tokenizer", rule)
    # The piece with the best score is merged first, so a piece's first merge gives its score.
    ranks: dict[str, int] = {}
    for pair in merges:
        ranks.setdefault("".join(pair), len(ranks))
    return dataclasses.replace(
        common,
        model="llama",
        kinds=list(map(_piece_kind, common.tokens, common.kinds)),
        scores=[-float(ranks.get(text, len(ranks))) for text in common.tokens],
        add_space_prefix=has_prefix,
    )


def _piece_kind(text: str, kind: int) -> int:
    """An added run of spaces is reached by merges, and must decode as spaces."""
    if BYTE_TOKEN.fullmatch(text):
        return Kind.BYTE
    return Kind.NORMAL if kind == Kind.USER_DEFINED and not text.strip(SPACE) else kind


def _refusal(path: Path, part: str, value: object) -> FileError:
    return FileError(f"{path}: ggpy knows no GGUF form of this {part}: {json.dumps(value)[:300]}")
