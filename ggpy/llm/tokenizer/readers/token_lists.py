"""Reads vocabularies with one token on each line: RWKV World's text file, and tiktoken's."""

import ast
import base64
from collections.abc import Callable
from pathlib import Path

from ggpy.errors import FileError
from ggpy.formats.files import read_text
from ggpy.llm.tokenizer.readers.tokenizer_config import read_config
from ggpy.llm.tokenizer.readers.tokenizer_json import entry_of, number_tokens
from ggpy.llm.tokenizer.vocabulary import BYTE_LETTERS, Kind, Vocabulary

WORLD_FILE = "rwkv_vocab_v20230424.txt"
BLANK_LINE = "\n\n"
WORLD_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] | trim }}{{ '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def of_bytes(path: Path) -> Vocabulary:
    tokens = [_escape(bytes([byte])) for byte in range(256)]
    return Vocabulary(path, "rwkv", tokens, [Kind.NORMAL] * 256)


def read_world(path: Path) -> Vocabulary:
    pieces = _read_lines(path, _world_line, "an id, a quoted token and its length in bytes")
    entries = {token: (_escape(piece), Kind.NORMAL) for token, piece in pieces.items()}
    config = read_config(path.parent)
    # The file leaves out token 0, the end of a text, to which a config may give its own name.
    listed = [x for x in config.listed if x["id"] not in pieces and x["content"] != BLANK_LINE]
    entries |= {0: ("<s>", Kind.CONTROL)} | {each["id"]: entry_of(each) for each in listed}
    tokens, kinds = number_tokens(path, entries)
    roles = {"bos": 0, "eos": 0}
    if r"\n\n" in tokens:  # a blank line ends a turn
        roles["eot"] = tokens.index(r"\n\n")
    fields = config.as_gguf(tokens, {}, roles)
    fields["chat_template"] = fields["chat_template"] or WORLD_TEMPLATE
    return Vocabulary(path, "rwkv", tokens, kinds, **fields)


def ends_turns_with_blank_line(vocabulary: Vocabulary) -> bool:
    """RWKV World has no control token for the end of a turn."""
    if vocabulary.model != "rwkv":
        return False
    ends = [vocabulary.tokens[token] for token in vocabulary.roles.values()]
    template = vocabulary.chat_template or ""
    return r"\n\n" in ends or template == "rwkv-world" or r"\n\n" in template.replace("\n", r"\n")


def read_tiktoken(path: Path, pre: str) -> Vocabulary:
    """The file holds no pattern, so the caller names it."""
    pieces = _read_lines(path, _tiktoken_line, "a token in base64 and its rank")
    ranks = {
        "".join(BYTE_LETTERS[byte] for byte in pieces[token]): token for token in sorted(pieces)
    }
    entries = {token: (text, Kind.NORMAL) for text, token in ranks.items()}
    config = read_config(path.parent)
    entries |= {each["id"]: (each["content"], Kind.CONTROL) for each in config.listed}
    tokens, kinds = number_tokens(path, entries)
    # tiktoken joins any two pieces that spell a token, in the order of the tokens' ranks.
    merges = [
        f"{text[:cut]} {text[cut:]}"
        for text in ranks
        for cut in range(1, len(text))
        if text[:cut] in ranks and text[cut:] in ranks
    ]
    fields = config.as_gguf(tokens, {each["id"]: each["content"] for each in config.listed}, {})
    return Vocabulary(path, "gpt2", tokens, kinds, pre=pre, merges=merges, **fields)


def _read_lines(
    path: Path, parse: Callable[[str], tuple[int, bytes]], expected: str
) -> dict[int, bytes]:
    pieces: dict[int, bytes] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            token, piece = parse(line.strip())
        except (ValueError, SyntaxError, AttributeError, RecursionError, MemoryError, TypeError):
            raise FileError(f"{path}: line {number} is {line[:60]!r}, not {expected}") from None
        if pieces.setdefault(token, piece) != piece:
            raise FileError(f"{path}: line {number} is a second token {token}")
    if not pieces:
        raise FileError(f"{path}: the file is empty")
    return pieces


def _world_line(line: str) -> tuple[int, bytes]:
    token, rest = line.split(maxsplit=1)
    literal, length = rest.rsplit(maxsplit=1)
    value = ast.literal_eval(literal)
    piece = value if isinstance(value, bytes) else value.encode()
    if len(piece) != int(length):
        raise ValueError(line)
    return int(token), piece


def _tiktoken_line(line: str) -> tuple[int, bytes]:
    encoded, rank = line.split()
    return int(rank), base64.b64decode(encoded, validate=True)


def _escape(piece: bytes) -> str:
    return repr(piece)[2:-1]
