"""A tokenizer.json, with the tokenizer_config.json and chat_template.jinja beside it."""

from pathlib import Path

from ggpy.errors import FileError
from ggpy.formats.tokenizer_json import checked_text, read_config
from ggpy.llm.chat import ChatTemplate
from ggpy.llm.tokenizer.base import Tokenizer
from ggpy.llm.tokenizer.library import Compiled


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        self._compiled = Compiled(path, checked_text(path))
        self._tokenizer = self._compiled.tokenizer
        self.vocabulary = max(self._tokenizer.get_vocab().values(), default=-1) + 1
        config = read_config(path.parent)
        if config.template is not None:
            self.chat_template = ChatTemplate(
                config.template_path, config.template, config.special_tokens
            )
        stop = self._tokenizer.token_to_id(config.special_tokens.get("eos_token", ""))
        self.stop_tokens = frozenset() if stop is None else frozenset([stop])
        sample = self.encode("a")
        if max(sample, default=0) >= self.vocabulary:
            raise FileError(f"{path}: it gives the token {max(sample)}, not in its vocabulary")
        first = sample[:1]
        if first and first != self.encode("a", add_special=False)[:1]:
            (self.start_token,) = first

    def _encode(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        return self._compiled.encode(text, add_special, parse_special)

    def _decode(self, ids: list[int], skip_special: bool) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special)
