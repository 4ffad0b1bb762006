"""Reads tokenizer_config.json and the other files with special tokens and chat templates."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ggpy.errors import FileError
from ggpy.formats.files import read_json, read_text
from ggpy.llm.tokenizer.vocabulary import TEMPLATE_VARIABLES

SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half a pair

AddedToken = dict[str, Any]  # as in tokenizer.json: "content", flags, and perhaps an "id"

_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")
_LISTS = ("additional_special_tokens", "extra_special_tokens")
# transformers' classes name these where no file does.
_CLASS_DEFAULTS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
}


class Config(NamedTuple):
    special_tokens: dict[str, str]  # bos_token and the like
    listed: list[AddedToken]  # those that have ids, in their order
    lists_flags: bool  # whether their flags are stated, and so override the tokenizer's
    named: list[AddedToken]  # special tokens, known only by their text
    # For a special token that no file mentions by name: its candidate texts and ids.
    guesses: dict[str, list[str | int]]
    template: str | None
    named_templates: dict[str, str]
    template_path: Path

    def names(self, added: Mapping[int, str]) -> dict[str, str]:
        """The special tokens. A guess counts if it is an added token, as configs have stale ids."""
        names = {}
        for name, guesses in self.guesses.items():
            texts = (added.get(each) if isinstance(each, int) else each for each in guesses)
            if found := next((text for text in texts if text in added.values()), None):
                names[name] = found
        return names | self.special_tokens

    def as_gguf(
        self, tokens: list[str], added: Mapping[int, str], fixed: Mapping[str, int]
    ) -> dict[str, Any]:
        """Fields of a `Vocabulary`, given the roles that are `fixed` by the tokenizer itself."""
        names = self.names(added)
        roles = {
            role: tokens.index(names[name])
            for role, name in TEMPLATE_VARIABLES.items()
            if names.get(name) in tokens
        }
        roles |= fixed
        known = {TEMPLATE_VARIABLES.get(role): tokens[token] for role, token in roles.items()}

        def completed(source: str) -> str:
            """GGUF has no keys for the other names, so the template sets them itself."""
            lines = [
                f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n"
                for name, text in names.items()
                if known.get(name) != text
                and name.isidentifier()
                and re.search(rf"\b{name}\b", source)
            ]
            return "".join(lines) + source

        return {
            "roles": roles,
            "chat_template": self.template and completed(self.template),
            "named_templates": {name: completed(x) for name, x in self.named_templates.items()},
        }


def read_config(folder: Path) -> Config:
    path = folder / "tokenizer_config.json"
    values = _read(path)
    # transformers lets the older files decide unless the config lists the added tokens.
    older = _read(folder / "special_tokens_map.json")
    is_listed = values.get("added_tokens_decoder") is not None
    sources = [older, values] if is_listed else [values, older]
    try:
        by_name, extra = _special_tokens(sources)
        named = [token for token in (*by_name.values(), *extra) if token]
        listed = _listed_tokens(folder, values, {token["content"] for token in named})
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise FileError(f"{path}: its added or special tokens are damaged: {error!r}") from error
    if any(SURROGATE.search(token["content"]) for token in listed + named):
        raise FileError(f"{path}: a special token is not valid Unicode")
    special_tokens = {name: token["content"] for name, token in by_name.items() if token}
    guesses = {name: x for name, x in _guesses(folder, values).items() if name not in by_name}
    templates, template_path = _templates(path, values)
    default = templates.pop("default", None)
    return Config(
        special_tokens, listed, is_listed, named, guesses, default, templates, template_path
    )


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def added_token(value: Any, **defaults: Any) -> AddedToken:
    fields = {"content": value} if isinstance(value, str) else value
    if not isinstance(fields["content"], str):
        raise TypeError(f"{fields['content']!r} is not a string")
    token = defaults | {key: bool(fields[key]) for key in _FLAGS if key in fields}
    token.setdefault("normalized", not token.get("special"))
    return dict.fromkeys(_FLAGS, False) | token | {"content": fields["content"]}


def _special_tokens(
    sources: list[dict[str, Any]],
) -> tuple[dict[str, AddedToken | None], list[AddedToken | None]]:
    """The named special tokens, with None for one that is set to null, and the unnamed ones."""

    def special(value: Any) -> AddedToken | None:
        token = added_token(value or "", special=True) | {"special": True}
        return token if token["content"] else None

    # Tokens that the vocabulary lacks get new ids in this order.
    order = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    by_name = {}
    extra: list[AddedToken | None] = []
    for source in sources:
        for key, value in source.items():
            if key.endswith("_token") and isinstance(value, str | dict | None):
                by_name[key] = special(value)
            elif key in (*_LISTS, "model_specific_special_tokens") and isinstance(value, dict):
                by_name |= {name: special(each) for name, each in value.items()}
            elif key in _LISTS:
                extra += map(special, value or [])
    return {name: by_name[name] for name in order if name in by_name} | by_name, extra


def _listed_tokens(folder: Path, values: dict[str, Any], special: set[str]) -> list[AddedToken]:
    entries = values.get("added_tokens_decoder")
    if entries is None:
        entries = {token: text for text, token in _read(folder / "added_tokens.json").items()}
    tokens = []
    for token, entry in entries.items():
        is_named = added_token(entry)["content"] in special
        found = added_token(entry, id=int(token), special=is_named)
        tokens.append(found | {"special": found["special"] or is_named})
    return sorted(tokens, key=lambda token: token["id"])


def _guesses(folder: Path, values: dict[str, Any]) -> dict[str, list[str | int]]:
    sections = []
    for file in ("config.json", "generation_config.json"):
        with contextlib.suppress(FileError):  # beside a lone vocabulary, it may be anything
            sections += [config := read_json(folder / file), config.get("text_config")]
    defaults = _CLASS_DEFAULTS.get(str(values.get("tokenizer_class")).removesuffix("Fast"), {})
    guesses: dict[str, list[str | int]] = {}
    for name in ("bos_token", "eos_token", "unk_token", "pad_token"):
        guesses[name] = [defaults[name]] if name in defaults else []
        for section in sections:
            ids = section.get(f"{name}_id") if isinstance(section, dict) else None
            guesses[name] += [x for x in (ids if type(ids) is list else [ids]) if type(x) is int]
    return guesses


def _templates(path: Path, values: dict[str, Any]) -> tuple[dict[str, str], Path]:
    """The templates by name. A .jinja file overrides the config, and that chat_template.json."""
    folder, found = path.parent, values.get("chat_template")
    if (own_file := folder / "chat_template.jinja").exists():
        path, found = own_file, read_text(own_file)
    elif found is None and (of_processor := folder / "chat_template.json").exists():
        path, found = of_processor, read_json(of_processor).get("chat_template")
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    templates = found if isinstance(found, dict) else {} if found is None else {"default": found}
    for file in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[file.stem] = read_text(file)
    if not all(isinstance(source, str) for source in templates.values()):
        raise FileError(f"{path}: chat_template is neither text nor a list of named templates")
    if any(SURROGATE.search(name + source) for name, source in templates.items()):
        raise FileError(f"{path}: chat_template is not valid Unicode")
    return templates, path
