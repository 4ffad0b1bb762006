"""`Vocabulary`: a tokenizer in GGUF's form, which readers make and `GgufTokenizer` runs."""

import dataclasses
import enum
import re
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ggpy.errors import FileError

KEY_PREFIX = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
# The variable by which a chat template reads each special token.
TEMPLATE_VARIABLES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
}

# Byte-level BPE spells each byte as one visible character.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(256 + index) for index, byte in enumerate(_HIDDEN)
}
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
BERT_CLEANING = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}

_HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_GEMMA4 = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')


def reply_markers(names: Container[str]) -> frozenset[str]:
    """Control tokens that part a reply's reasoning, answer and tool calls, and so stay in its text.

    gpt-oss writes several messages in one reply, so its `<|end|>` is one of them, and ends nothing.
    """
    own = _HARMONY if "<|channel|>" in names else _GEMMA4
    return frozenset(name for name in own if name in names)


def byte_token(byte: int) -> str:
    return f"<0x{byte:02X}>"


def looks_like_control(name: str) -> bool:
    """Publishers often forget to mark these as special. DeepSeek's bars are the wide ones."""
    return re.fullmatch("<[|\uff5c].*[|\uff5c]>", name) is not None


class Kind(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    path: Path
    model: str  # a key of `ALGORITHMS`
    tokens: list[str]
    kinds: list[int]
    roles: dict[str, int] = field(default_factory=dict)  # the ids of "bos", "eos" and the like
    add_bos: bool = False
    add_eos: bool = False
    chat_template: str | None = None
    pre: str = "default"
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    add_space_prefix: bool = False
    name: str = ""  # the model's
    nfc: bool = False  # whether text is put in Unicode's composed form first
    lowercase: bool = False  # these two are WordPiece's
    strip_accents: bool = False
    named_templates: dict[str, str] = field(default_factory=dict)  # all but the default
    variables: dict[str, str] = field(default_factory=dict)  # for templates, beside the roles

    def padded(self, size: int) -> "Vocabulary":
        """With a token for each row of an embedding, as llama.cpp requires."""
        if len(self.tokens) > size:
            raise FileError(
                f"{self.path}: the tokenizer has {len(self.tokens)} tokens, the model only {size}"
            )
        padding = range(len(self.tokens), size)
        return dataclasses.replace(
            self,
            tokens=self.tokens + [f"[PAD{token}]" for token in padding],
            kinds=self.kinds + [Kind.UNUSED] * len(padding),
            scores=self.scores and self.scores + [-1e9] * len(padding),
        )

    def metadata(self) -> dict[str, Any]:
        values = {
            "model": self.model,
            "pre": self.pre,
            "tokens": self.tokens,
            "token_type": list(map(int, self.kinds)),
            "merges": self.merges,
            "scores": self.scores,
            "add_bos_token": self.add_bos,
            "add_eos_token": self.add_eos,
            "add_space_prefix": self.add_space_prefix,
            **{f"{role}_token_id": token for role, token in self.roles.items()},
        }
        values |= {"normalizer.nfc": True} if self.nfc else {}
        if self.model == "bert":
            values["normalizer.lowercase"] = self.lowercase
            values["normalizer.strip_accents"] = self.strip_accents
        templates: dict[str, Any] = {TEMPLATE_KEY: self.chat_template} if self.chat_template else {}
        if self.named_templates:
            named = {re.sub("[^A-Za-z0-9]", "_", x): y for x, y in self.named_templates.items()}
            templates |= {f"{TEMPLATE_KEY}.{name}": source for name, source in named.items()}
            templates[f"{TEMPLATE_KEY}s"] = list(named)
        return {KEY_PREFIX + key: value for key, value in values.items()} | templates
