"""A vocabulary in GGUF's form, applied as llama.cpp applies it."""

import functools
import string
from typing import Any

from ggpy.formats.token_lists import BLANK_LINE, ends_turns_with_blank_line
from ggpy.formats.vocabulary import Kind, Vocabulary
from ggpy.llm.chat import ChatTemplate
from ggpy.llm.tokenizer.base import Tokenizer
from ggpy.llm.tokenizer.codecs import CODECS, Codec

# Many files mark only one of their end tokens, so llama.cpp knows these by their text.
_ENDS = {
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<EOT>", "[EOT]"),
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token"}
_CONTROLS = (Kind.CONTROL, Kind.UNKNOWN)


class GgufTokenizer(Tokenizer):
    def __init__(self, source: Vocabulary) -> None:
        self._source = source
        self.vocabulary = len(source.tokens)
        tokens, roles = source.tokens, source.roles
        self.start_token = roles["bos"] if source.add_bos else None
        ends = [token for token, text in enumerate(tokens) if text in _ENDS]
        self.stop_tokens = frozenset(ends + [roles[role] for role in _END_ROLES if role in roles])
        self.stop_texts = (BLANK_LINE,) if ends_turns_with_blank_line(source) else ()
        self._kinds = list(source.kinds)
        for token in ends:
            if self._kinds[token] != Kind.USER_DEFINED:
                self._kinds[token] = Kind.CONTROL
        if source.chat_template is not None:
            names = {
                key: tokens[roles[role]] for role, key in _TEMPLATE_NAMES.items() if role in roles
            }
            self.chat_template = ChatTemplate(source.path, source.chat_template, names)

    @functools.cached_property
    def _codec(self) -> Codec:
        """Built on first use: generating from ids needs only the end tokens."""
        return CODECS[self._source.model](self._source)

    @functools.cached_property
    def _specials(self) -> list[tuple[str, int]]:
        """The tokens that are cut out of a text first, the longest before the others."""
        kinds = {*_CONTROLS, Kind.USER_DEFINED}
        texts = self._source.tokens
        found = [(texts[token], token) for token, kind in enumerate(self._kinds) if kind in kinds]
        return sorted(
            (each for each in found if each[0]),
            key=lambda each: -len(each[0].encode(errors="surrogateescape")),
        )

    def encode_chat(self, messages: Any, reply: str = "", **variables: Any) -> list[int]:
        ids = super().encode_chat(messages, reply, **variables)
        # Converters may take the start token out of a template, as llama.cpp adds it.
        is_missing = self.start_token is not None and ids[:1] != [self.start_token]
        return [self._source.roles["bos"], *ids] if is_missing else ids

    def _encode(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        source = self._source
        ids = [source.roles["bos"]] if add_special and source.add_bos else []
        for part in self._partition(text, parse_special):
            if isinstance(part, int):
                ids.append(part)
            elif part:
                ids += self._codec.encode(" " + part if source.add_space_prefix else part)
        return [*ids, source.roles["eos"]] if add_special and source.add_eos else ids

    def _partition(self, text: str, parse_special: bool) -> list[str | int]:
        parts: list[str | int] = [text]
        for special, token in self._specials:
            if special not in text or (self._kinds[token] in _CONTROLS and not parse_special):
                continue
            spaces = string.whitespace if self._swallows_spaces(special) else ""
            before, parts = parts, []
            for part in before:
                first, *others = part.split(special) if isinstance(part, str) else [part]
                parts.append(first)
                for other in others:
                    parts += [token, str(other).lstrip(spaces)]
        return parts

    def _swallows_spaces(self, special: str) -> bool:
        """GGUF has no flag for this, so llama.cpp goes by the model's name."""
        is_phi3 = "phi3" in self._source.name.lower().replace("phi-3", "phi3")
        return is_phi3 and special not in ("<unk>", "<s>", "<|endoftext|>")

    def _decode(self, ids: list[int], skip_special: bool) -> str:
        data = b"".join(self._piece(token, skip_special) for token in ids)
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self._source.add_space_prefix else text

    def _piece(self, token: int, skip_special: bool) -> bytes:
        # An embedding may have more rows than the vocabulary has tokens.
        kind = self._kinds[token] if token < self.vocabulary else Kind.UNUSED
        if kind == Kind.UNUSED or (skip_special and kind in _CONTROLS):
            return b""
        text = self._source.tokens[token]
        if kind in _CONTROLS or kind == Kind.USER_DEFINED:
            return text.encode(errors="surrogateescape")
        return self._codec.decode(text)
