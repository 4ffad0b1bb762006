"""The tokenizer that runs a tokenizer.json through the `tokenizers` library."""

import json
import secrets
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import ggpy as gg
from ggpy.llm.tokenizer.chat.prompt import TextRange
from ggpy.llm.tokenizer.chat.template import ChatTemplate
from ggpy.llm.tokenizer.readers.tokenizer_config import read_config
from ggpy.llm.tokenizer.readers.tokenizer_json import added_tokens, checked_text, with_added_tokens
from ggpy.llm.tokenizer.runtime.algorithms import (
    byte_level_bytes,
    check_bytes,
    lacking_character,
    sentence_piece_bytes,
)
from ggpy.llm.tokenizer.runtime.base import Tokenizer, between
from ggpy.llm.tokenizer.runtime.library import Compiled
from ggpy.llm.tokenizer.vocabulary import BYTE_LETTERS, byte_token, reply_markers

_JOINS_WORDS = ("WordPiece", "BPEDecoder", "CTC")
"""With these decoders, or with none, a token's text depends on its neighbours."""


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        self._path, config = path, read_config(path.parent)
        self._description = with_added_tokens(path, checked_text(path), config)
        self._compiled = Compiled(path, self._description)
        self._renamed: dict[frozenset[str], Compiled] = {}
        self._secret = secrets.token_hex(16)
        ids = self._compiled.tokenizer.get_vocab()
        self.vocabulary = max(ids.values(), default=-1) + 1

        listed, _, _ = added_tokens(path, self._description)
        added = [each for each in listed if each["content"] in ids]
        self._added = {each["content"]: ids[each["content"]] for each in added}
        self._special = frozenset(each["content"] for each in added if each["special"])
        self._skipped = {self._added[x] for x in self._special - reply_markers(self._added)}
        self._normalised = frozenset(each["content"] for each in added if each["normalized"])
        names = config.names({token: name for name, token in self._added.items()})
        self.stop_tokens = frozenset([ids[names["eos_token"]]] if "eos_token" in names else [])

        # BPE silently drops a character that it has no token for.
        is_byte_level = self._compiled.is_byte_level
        letters = BYTE_LETTERS.items() if is_byte_level else ()
        self._lacking_bytes = bytes(byte for byte, letter in letters if letter not in ids)
        # WordPiece and Unigram, known by these keys, have an unknown token for those.
        keys = ('"max_input_chars_per_word"', '"unk_id"')
        self._drops_nothing = (
            is_byte_level
            or any(key in self._description for key in keys)
            or all(
                byte_token(byte) in ids or (byte < 128 and chr(byte) in ids) for byte in range(256)
            )
        )

        sample = self._compiled.encode("a", add_special=True)
        if max(sample, default=0) >= self.vocabulary:
            raise gg.FileError(f"{path}: it gives the token {max(sample)}, not in its vocabulary")
        if sample and sample[:1] != self._compiled.encode("a")[:1]:
            self.start_token = sample[0]
            names.setdefault("bos_token", self._decode(sample[:1], False))
        if config.template or config.named_templates:
            self.chat_template = ChatTemplate(
                config.template_path, config.template or "", names, config.named_templates
            )

    def _encode(
        self, text: str, add_special: bool, hidden: frozenset[str], own: Sequence[TextRange]
    ) -> list[int]:
        self._check_characters(text)
        ids = self._compiled.encode(text, add_special)
        if not hidden:
            return ids
        names, plain = [text[start:end] for start, end in own], between(text, own)
        controls = {self._added[name] for name in hidden}
        allowed = [self._added[name] for name in names] + self._compiled.encode("", add_special)
        # A name may also appear only once the text is normalised.
        suspects = plain if own and hidden & self._normalised else []
        if Counter(token for token in ids if token in controls) <= Counter(allowed) and all(
            controls.isdisjoint(self._compiled.encode(part)) for part in suspects
        ):
            return ids
        aliases = [*map(self._alias, names), ""]
        text = "".join(part + alias for part, alias in zip(plain, aliases))
        return self._with_aliases(hidden).encode(text, add_special)

    def _alias(self, name: str) -> str:
        return f"\ue000{self._secret}{self._added[name]}\ue000"

    def _with_aliases(self, hidden: frozenset[str]) -> Compiled:
        """The same tokenizer, with names for these tokens that no caller can write.

        Encoding the pieces of a text one by one would not do: a tokenizer treats the start of a
        text, and the spaces beside a token, in its own way.
        """
        if hidden not in self._renamed:
            description = json.loads(self._description)
            model, aliases = description["model"], {name: self._alias(name) for name in hidden}
            for token in description["added_tokens"]:
                if alias := aliases.get(token["content"]):
                    token |= {"content": alias, "normalized": False, "single_word": False}
            if isinstance(model["vocab"], dict):
                model["vocab"] = {aliases.get(x, x): token for x, token in model["vocab"].items()}
            else:
                model["vocab"] = [[aliases.get(x, x), score] for x, score in model["vocab"]]
            if model.get("unk_token") in aliases:
                model["unk_token"] = aliases[model["unk_token"]]
            if "merges" in model:
                pairs = (x.split(" ") if isinstance(x, str) else x for x in model["merges"])
                model["merges"] = [x for x in pairs if hidden.isdisjoint([*x, "".join(x)])]
            self._renamed[hidden] = Compiled(self._path, json.dumps(description))
        return self._renamed[hidden]

    def _check_characters(self, text: str) -> None:
        check_bytes(self._path, text, self._lacking_bytes)
        if not self._drops_nothing:
            for name in self._added:
                text = text.replace(name, "")
            for character in sorted(set("".join(text.split()))):
                if not self._decode(self._compiled.encode(character), False).strip():
                    raise lacking_character(self._path, character)

    def token_bytes(self) -> list[bytes]:
        decoder = json.dumps(json.loads(self._description).get("decoder"))
        if decoder == "null" or any(f'"{x}"' in decoder for x in _JOINS_WORDS):
            raise gg.Error(f"{self._path}: a grammar needs a byte-level or SentencePiece tokenizer")
        decode = byte_level_bytes if self._compiled.is_byte_level else sentence_piece_bytes
        pieces = [b""] * self.vocabulary
        for name, token in self._compiled.tokenizer.get_vocab().items():
            pieces[token] = b"" if name in self._special else decode(name)
        return pieces

    def _decode(self, ids: list[int], skip_special: bool) -> str:
        ids = [token for token in ids if token not in self._skipped] if skip_special else ids
        return self._compiled.tokenizer.decode(ids, skip_special_tokens=False)
