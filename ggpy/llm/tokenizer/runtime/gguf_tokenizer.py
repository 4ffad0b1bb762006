"""The tokenizer that runs a `Vocabulary`, and gives the same tokens as llama.cpp."""

import functools
import itertools
import string
import unicodedata
from collections.abc import Sequence
from typing import Any

from ggpy.llm.tokenizer.chat.prompt import TextRange
from ggpy.llm.tokenizer.chat.template import ChatTemplate
from ggpy.llm.tokenizer.readers.token_lists import BLANK_LINE, ends_turns_with_blank_line
from ggpy.llm.tokenizer.runtime.algorithms import ALGORITHMS, Algorithm
from ggpy.llm.tokenizer.runtime.base import Tokenizer, between
from ggpy.llm.tokenizer.vocabulary import TEMPLATE_VARIABLES, Kind, Vocabulary, reply_markers

# Many files mark only one of their end tokens, so llama.cpp knows these by their text.
_ENDS = {
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<EOT>", "[EOT]"),
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_CONTROLS = (Kind.CONTROL, Kind.UNKNOWN)


class GgufTokenizer(Tokenizer):
    def __init__(self, source: Vocabulary) -> None:
        self._source = source
        self.vocabulary = len(source.tokens)
        tokens, roles = source.tokens, source.roles
        self.start_token = roles["bos"] if source.add_bos else None
        texts = set(tokens)
        self._markers = reply_markers(texts)
        self._known_pieces: dict[bool, dict[int, bytes]] = {False: {}, True: {}}  # by skip_special
        # In Gemma's vocabularies, this is HTML's tag.
        ending = _ENDS - self._markers - ({"</s>"} if "<eos>" in texts else set())
        ends = [token for token, text in enumerate(tokens) if text in ending]
        self.stop_tokens = frozenset(ends + [roles[role] for role in _END_ROLES if role in roles])
        self.stop_texts = (BLANK_LINE,) if ends_turns_with_blank_line(source) else ()
        self._kinds = list(source.kinds)
        for token in ends:
            if self._kinds[token] != Kind.USER_DEFINED:
                self._kinds[token] = Kind.CONTROL
        named_kinds = {*_CONTROLS, Kind.USER_DEFINED}
        added = [token for token, kind in enumerate(self._kinds) if kind in named_kinds]
        added.sort(key=lambda token: -len(tokens[token].encode(errors="surrogateescape")))
        self._added: dict[str, int] = {}  # the longest names are matched first
        for token in added:
            if tokens[token]:
                self._added.setdefault(tokens[token], token)
        self._special = frozenset(
            x for x, at in self._added.items() if self._kinds[at] in _CONTROLS
        )
        if source.chat_template or source.named_templates:
            names = {
                x: tokens[roles[role]] for role, x in TEMPLATE_VARIABLES.items() if role in roles
            }
            self.chat_template = ChatTemplate(
                source.path,
                source.chat_template or "",
                names | source.variables,
                source.named_templates,
            )

    @functools.cached_property
    def _algorithm(self) -> Algorithm:
        """Built on first use: generating from ids needs only the end tokens."""
        source, unused = self._source, int(Kind.UNUSED)
        is_used = [kind != unused for kind in self._kinds]
        spelled = dict(itertools.compress(zip(source.tokens, itertools.count()), is_used))
        for text in self._controls:
            spelled.pop(text, None)
        return ALGORITHMS[source.model](source, spelled)

    def encode_chat(self, messages: Any, reply: str = "", **variables: Any) -> list[int]:
        ids = super().encode_chat(messages, reply, **variables)
        # Converters may take the start token out of a template, as llama.cpp adds it.
        is_missing = self.start_token is not None and ids[:1] != [self.start_token]
        return [self._source.roles["bos"], *ids] if is_missing else ids

    def _encode(
        self, text: str, add_special: bool, hidden: frozenset[str], own: Sequence[TextRange]
    ) -> list[int]:
        source = self._source
        ids = [source.roles["bos"]] if add_special and source.add_bos else []
        for part in self._partition(text, hidden, own):
            if isinstance(part, int):
                ids.append(part)
            elif part:
                part = unicodedata.normalize("NFC", part) if source.nfc else part
                ids += self._algorithm.encode(" " + part if source.add_space_prefix else part)
        return [*ids, source.roles["eos"]] if add_special and source.add_eos else ids

    def _partition(
        self, text: str, hidden: frozenset[str], own: Sequence[TextRange]
    ) -> list[str | int]:
        first, *others = between(text, own)
        parts: list[str | int] = [first]
        for (start, end), other in zip(own, others):
            parts += self._token_and_rest(text[start:end], other)
        for name in self._added:
            if name in hidden or name not in text:
                continue
            before, parts = parts, []
            for part in before:
                head, *tails = part.split(name) if isinstance(part, str) else [part]
                parts.append(head)
                for tail in tails:
                    parts += self._token_and_rest(name, str(tail))
        return parts

    def _token_and_rest(self, name: str, rest: str) -> tuple[int, str]:
        """GGUF has no flag for stripping the spaces after it, so llama.cpp goes by the model."""
        is_phi3 = "phi3" in self._source.name.lower().replace("phi-3", "phi3")
        strips = is_phi3 and name not in ("<unk>", "<s>", "<|endoftext|>")
        return self._added[name], rest.lstrip(string.whitespace) if strips else rest

    def _decode(self, ids: list[int], skip_special: bool) -> str:
        pieces = self._known_pieces[bool(skip_special)]
        for token in itertools.filterfalse(pieces.__contains__, ids):
            is_marker = token in map(self._added.get, self._markers)
            pieces[token] = self._piece(token, skip_special and not is_marker)
        text = b"".join(map(pieces.__getitem__, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._source.add_space_prefix else text

    def token_bytes(self) -> list[bytes]:
        return [self._piece(token, True) for token in range(self.vocabulary)]

    def _piece(self, token: int, skip_special: bool) -> bytes:
        # An embedding may have more rows than the vocabulary has tokens.
        kind = self._kinds[token] if token < self.vocabulary else Kind.UNUSED
        if kind == Kind.UNUSED or (skip_special and kind in _CONTROLS):
            return b""
        text = self._source.tokens[token]
        if kind in _CONTROLS or kind == Kind.USER_DEFINED:
            return text.encode(errors="surrogateescape")
        return self._algorithm.decode(text)
