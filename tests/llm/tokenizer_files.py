"""Small tokenizers as publishers save them. Tokens 0 to 255 are the bytes, and "ab" merges."""

import base64
import json

from ggpy.llm.tokenizer import GgufTokenizer
from ggpy.llm.tokenizer.readers import token_lists
from tests.llm.vocabularies import LETTERS

START, END = 257, 258  # of `byte_pairs`
NAMES = ("<|im_start|>", "<|im_end|>")


def added(text, **changes):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"content": text, "special": True, **flags, **changes}


def write_json(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def _write(folder, first, parts, config):
    tokens = [added(name, id=token) for token, name in enumerate(NAMES, first)]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": NAMES[1]} | config
    description = {"version": "1.0", "added_tokens": tokens, **parts}
    write_json(folder, tokenizer=description, tokenizer_config=config)
    return folder / "tokenizer.json"


def byte_pairs(folder, **config):
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocabulary = {LETTERS[byte]: byte for byte in range(256)} | {"ab": 256}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [["a", "b"]]}
    return _write(folder, START, {"pre_tokenizer": step, "decoder": step, "model": model}, config)


def pieces(folder, **config):
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "ab", "▁a", *NAMES]
    vocabulary = {text: token for token, text in enumerate(tokens)}
    merges = [["a", "b"], ["▁", "a"]]
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    parts = {
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": merges},
    }
    return _write(folder, len(tokens) - 2, parts, config)


def tiktoken(folder, template):
    entries = [bytes([byte]) for byte in range(256)] + [b"ab"]
    lines = [f"{base64.b64encode(entry).decode()} {rank}" for rank, entry in enumerate(entries)]
    (folder / "tiktoken.model").write_text("\n".join(lines))
    listed = {str(token): added(name) for token, name in enumerate(NAMES, START)}
    write_json(folder, tokenizer_config={"added_tokens_decoder": listed, "chat_template": template})
    return GgufTokenizer(token_lists.read_tiktoken(folder / "tiktoken.model", "kimi-k2"))
