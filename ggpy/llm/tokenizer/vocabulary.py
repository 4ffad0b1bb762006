"""A tokenizer as GGUF stores it, under the `tokenizer.` keys of its metadata."""

import dataclasses
import enum
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ggpy.errors import FileError
from ggpy.formats.settings import Settings
from ggpy.llm.tokenizer import pretokenizers

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
# What a chat template calls the token of a role.
TEMPLATE_VARIABLES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
}
# Only templates use these. The first is misspelled in GGUF.
_OTHER_VARIABLES = {"seperator": "sep_token", "cls": "cls_token", "mask": "mask_token"}
_ROLES = (*TEMPLATE_VARIABLES, "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

# Byte-level BPE spells each byte as one visible character.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(256 + index) for index, byte in enumerate(_HIDDEN)
}
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's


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
    model: str  # "gpt2" is byte-level BPE, "llama" SentencePiece, "rwkv" the longest match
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
    named_templates: dict[str, str] = field(default_factory=dict)  # all but the default
    variables: dict[str, str] = field(default_factory=dict)  # for templates, beside the roles

    def padded(self, size: int) -> "Vocabulary":
        """With a token for each row of an embedding, as llama.cpp requires."""
        if len(self.tokens) > size:
            raise FileError(
                f"{self.path}: the tokenizer has {len(self.tokens)} tokens, the model only {size}"
            )
        spare = range(len(self.tokens), size)
        return dataclasses.replace(
            self,
            tokens=self.tokens + [f"[PAD{token}]" for token in spare],
            kinds=self.kinds + [Kind.UNUSED] * len(spare),
            scores=self.scores and self.scores + [-1e9] * len(spare),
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
        templates: dict[str, Any] = {_TEMPLATE: self.chat_template} if self.chat_template else {}
        if self.named_templates:
            named = {re.sub("[^A-Za-z0-9]", "_", x): y for x, y in self.named_templates.items()}
            templates |= {f"{_TEMPLATE}.{name}": source for name, source in named.items()}
            templates[f"{_TEMPLATE}s"] = list(named)
        return {_PREFIX + key: value for key, value in values.items()} | templates


def is_in(metadata: Settings) -> bool:
    return metadata.values.get(f"{_PREFIX}model") not in (None, "none", "no_vocab")


def read(metadata: Settings) -> Vocabulary:
    """What a file leaves out has llama.cpp's default."""
    general = Settings(metadata.path, metadata.values)
    settings = Settings(metadata.path, metadata.values, _PREFIX)
    settings.allow_only("model", "gpt2", "llama", "rwkv")
    for key in ("normalizer.lowercase", "normalizer.strip_accents"):
        settings.allow_only(key, False)
    model = settings.get("model", str)
    tokens = _array(settings, "tokens", {str})
    is_bpe, is_pieces = model == "gpt2", model == "llama"
    pre = _pre_tokenizer(settings) if is_bpe else "default"

    roles = {"unknown": 0, "bos": 1, "eos": 2} if is_pieces else {}
    for role in _ROLES:
        if (key := f"{role}_token_id") in settings:
            roles[role] = settings.get(key, int)
    # Some converters write -1, as an unsigned number, for a token that there is not.
    roles = {role: token for role, token in roles.items() if 0 <= token < len(tokens)}

    def adds(role: str, default: bool) -> bool:
        is_added = settings.get(f"add_{role}_token", bool, default) and model != "rwkv"
        if is_added and role not in roles:
            raise settings.error(f"{role}_token_id", "expected the token that is added to texts")
        return is_added

    return Vocabulary(
        metadata.path,
        model,
        tokens,
        _per_token(settings, "token_type", {int}, len(tokens), Kind.NORMAL),
        roles,
        add_bos=adds("bos", is_pieces or pretokenizers.BY_NAME[pre].adds_start),
        add_eos=adds("eos", False),
        chat_template=general.get(_TEMPLATE, str, "") or None,
        pre=pre,
        merges=_array(settings, "merges", {str}) if is_bpe else [],
        scores=_per_token(settings, "scores", {float, int}, len(tokens), 0.0) if is_pieces else [],
        add_space_prefix=is_pieces and settings.get("add_space_prefix", bool, True),
        name=general.get("general.name", str, ""),
        nfc=settings.get("normalizer.nfc", bool, False),
        variables={
            name: tokens[token]
            for role, name in _OTHER_VARIABLES.items()
            if 0 <= (token := settings.get(f"{role}_token_id", int, -1)) < len(tokens)
        },
        named_templates={
            key.removeprefix(f"{_TEMPLATE}."): general.get(key, str)
            for key in metadata.values
            if key.startswith(f"{_TEMPLATE}.")
        },
    )


def _pre_tokenizer(settings: Settings) -> str:
    name = settings.get("pre", str, "")
    if name not in pretokenizers.BY_NAME:
        problem = (
            f"the pre-tokenizer {name[:80]!r} is unknown" if name else "names no pre-tokenizer"
        )
        raise FileError(
            f"{settings.path}: {problem} ({_PREFIX}pre), and a guess would give wrong tokens; "
            "name the model's tokenizer.json with --tokenizer or tokenizer="
        )
    return name


def _array(settings: Settings, key: str, types: set[type]) -> list[Any]:
    values = settings.get(key, list)
    if not values or not set(map(type, values)) <= types:
        raise settings.error(key, f"expected a list of {'strings' if str in types else 'numbers'}")
    return values


def _per_token(settings: Settings, key: str, types: set[type], count: int, default: Any) -> Any:
    values = _array(settings, key, types) if key in settings else [default] * count
    if len(values) < count:
        raise settings.error(key, f"expected a value for each of the {count} tokens")
    return values[:count]
