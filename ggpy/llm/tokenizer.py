"""Text to token ids and back."""

import abc
import os
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ggpy as gg
from ggpy.formats import Checkpoint, hub
from ggpy.formats.files import read_json, read_text
from ggpy.llm.arguments import check_tokens
from ggpy.llm.chat import ChatTemplate

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer(abc.ABC):
    vocabulary: int
    stop_tokens: frozenset[int] = frozenset()
    chat_template: ChatTemplate | None = None

    @abc.abstractmethod
    def _encode(self, text: str, add_special: bool) -> list[int]: ...

    @abc.abstractmethod
    def _decode(self, ids: list[int], skip_special: bool) -> str: ...

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """`add_special` adds what the model expects around a text, such as a start token."""
        if not isinstance(text, str):
            raise gg.Error(f"encode: expected text, got {reprlib.repr(text)}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise gg.Error(f"encode: character {error.start} is not valid Unicode") from None
        return self._encode(text, add_special)

    def encode_chat(self, messages: Any) -> list[int]:
        if self.chat_template is None:
            raise gg.Error("chat: this model has no chat template; give it plain text")
        # The template writes the start token itself.
        return self.encode(self.chat_template.render(messages), add_special=False)

    def decode(self, tokens: Iterable[int], skip_special: bool = False) -> str:
        return self._decode(check_tokens(tokens, self.vocabulary), skip_special)

    def stream(self, tokens: Iterable[int], before: Iterable[int] = ()) -> Iterator[str]:
        """The text of `tokens` as they come, in whole characters and without special tokens.

        A token's text can depend on its neighbour, so each is decoded after what came `before`.
        """
        window = list(before)
        shown = self._length_of_whole_characters(window)
        fresh = len(window)  # where the tokens since the last whole character begin
        for token in tokens:
            window.append(token)
            text = self._decode(window, True)[shown:]
            whole = text.rstrip(_INCOMPLETE)
            if not whole:
                continue
            yield whole
            shown += len(whole)
            if whole == text:
                # The last piece is context enough, unless it starts inside a character.
                piece = self._decode(window[fresh:], True)
                if not piece.startswith(_INCOMPLETE):
                    window, shown = window[fresh:], len(piece)
                fresh = len(window)

    def _length_of_whole_characters(self, ids: list[int]) -> int:
        # Some decoders spoil a whole run of bytes for one unfinished character, so step back too.
        ends = range(len(ids), max(len(ids) - 4, 0), -1)
        texts = (self._decode(ids[:end], True).rstrip(_INCOMPLETE) for end in ends)
        return max(map(len, texts), default=0)


class ByteTokenizer(Tokenizer):
    vocabulary = 256

    def _encode(self, text: str, add_special: bool) -> list[int]:
        return list(text.encode())

    def _decode(self, ids: list[int], skip_special: bool) -> str:
        return bytes(ids).decode(errors="replace")


class JsonTokenizer(Tokenizer):
    """A tokenizer.json, with the tokenizer_config.json and chat_template.jinja beside it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tokenizer = _compile(path)
        self.vocabulary = max(self._tokenizer.get_vocab().values(), default=-1) + 1
        config_path = path.with_name("tokenizer_config.json")
        config = read_json(config_path) if config_path.exists() else {}
        special_tokens = _special_tokens(config)
        self.chat_template = _chat_template(config_path, config, special_tokens)
        stop = self._tokenizer.token_to_id(special_tokens.get("eos_token", ""))
        self.stop_tokens = frozenset() if stop is None else frozenset([stop])

    def _encode(self, text: str, add_special: bool) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special).ids)
        except Exception as error:
            raise gg.FileError(f"{self._path}: cannot encode the text: {error}") from error

    def _decode(self, ids: list[int], skip_special: bool) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special)


def open_tokenizer(checkpoint: Checkpoint, source: str | os.PathLike[str] | None) -> Tokenizer:
    """The tokenizer that `source` names, or else the checkpoint's own."""
    if isinstance(source, str) and hub.is_name(source):
        source = hub.fetch_tokenizer(source)
    if source is not None:
        path = Path(os.path.expanduser(source))
        return JsonTokenizer(path / "tokenizer.json" if os.path.isdir(path) else path)
    if checkpoint.tokens_are_bytes:
        return ByteTokenizer()
    folder = checkpoint.tokenizer_folder
    if folder is not None and (folder / "tokenizer.json").exists():
        return JsonTokenizer(folder / "tokenizer.json")
    raise gg.FileError(
        f"{checkpoint.path}: no tokenizer that ggpy reads, so the model takes only token ids; "
        "for text, name its tokenizer.json with --tokenizer or tokenizer="
    )


def _compile(path: Path) -> Any:
    import tokenizers

    text = read_text(path)
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(text)
        # Settings left over from training would cut or pad a prompt in silence.
        if hasattr(tokenizer, "compile"):  # from version 1.0
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    except Exception as error:  # before 1.0, the library raises nothing narrower
        raise gg.FileError(f"{path}: not a usable tokenizer: {error}") from error


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    texts = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token")
    }
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _chat_template(
    config_path: Path, config: dict[str, Any], special_tokens: dict[str, str]
) -> ChatTemplate | None:
    path = config_path.with_name("chat_template.jinja")
    if path.exists():
        return ChatTemplate(path, read_text(path), special_tokens)
    source = config.get("chat_template")
    if source is None:
        return None
    for entry in source if isinstance(source, list) else []:
        if isinstance(entry, dict) and entry.get("name") == "default":
            source = entry.get("template")
    if not isinstance(source, str):
        raise gg.FileError(f"{config_path}: chat_template is not text, and names no default")
    return ChatTemplate(config_path, source, special_tokens)
