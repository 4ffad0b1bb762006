"""Small vocabularies of each kind, as GGUF's `tokenizer.ggml.` settings."""

import gguf.vocab

from ggpy.llm import reading
from ggpy.llm.tokenizer import open_tokenizer
from tests.formats.writers import write_gguf

NORMAL, UNKNOWN, CONTROL, USER, UNUSED, BYTE = range(1, 7)
LETTERS = gguf.vocab.bytes_to_unicode()
SPECIALS = {"<s>": CONTROL, "<|im_end|>": CONTROL, "<think>": USER, "<think>>": USER}


def spell(text):
    return "".join(LETTERS[byte] for byte in text.encode())


def _stretches(text, longest):
    sizes = range(2, min(longest, len(text)) + 1)
    return list(dict.fromkeys(text[i : i + n] for n in sizes for i in range(len(text) - n + 1)))


def _with_specials(model, tokens, kinds):
    return {
        "model": model,
        "tokens": [*tokens, *SPECIALS],
        "token_type": [*kinds, *SPECIALS.values()],
        "bos_token_id": len(tokens),
        "eos_token_id": len(tokens) + 1,
    }


def byte_pairs(text, pre, longest=99):
    """Any two neighbours in the text merge, so each word is one token, up to `longest` bytes."""
    words = [word for word in _stretches(spell(text), longest) if word not in SPECIALS]
    merges = [f"{word[:cut]} {word[cut:]}" for word in words for cut in range(1, len(word))]
    merges = [pair for pair in merges if not SPECIALS.keys() & pair.split(" ")]
    tokens = [LETTERS[byte] for byte in range(256)] + words
    return _with_specials("gpt2", tokens, [NORMAL] * len(tokens)) | {"pre": pre, "merges": merges}


def pieces(scores):
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + list(scores)
    values = _with_specials("llama", tokens, [BYTE] * 256 + [NORMAL] * len(scores))
    return values | {"scores": [0.0] * 256 + [*map(float, scores.values())] + [0.0] * len(SPECIALS)}


def pieces_of(text, random):
    """Half of the text's short stretches, with few distinct scores, so that many tie."""
    spaced = text.replace(" ", "▁").replace("\0", "")
    words = sorted(set(spaced)) + _stretches(spaced, 5)
    chosen = [word for word in words if random.random() < 0.6 and word not in SPECIALS]
    return pieces({word: -random.integers(5) for word in chosen})


def world_file(folder, words):
    """As RWKV publishes it: token 0 is left out, and the bytes come first."""
    entries = [bytes([byte]) for byte in range(256)] + words
    lines = [
        f"{token} {entry!r} {len(entry.encode() if isinstance(entry, str) else entry)}\n"
        for token, entry in enumerate(entries, 1)
    ]
    path = folder / "rwkv_vocab_v20230424.txt"
    path.write_text("".join(lines), encoding="utf-8")
    return path


def metadata(values):
    return {key if "." in key else f"tokenizer.ggml.{key}": value for key, value in values.items()}


def write(folder, values):
    return write_gguf(folder / "vocabulary.gguf", "llama", metadata(values), {})


def tokenizer_of(path, source=None):
    return open_tokenizer(reading.read(path), source)
