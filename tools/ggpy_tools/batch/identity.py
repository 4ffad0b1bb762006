"""What a job's model and tokenizer are, wherever their files lie."""

import hashlib
import json
from pathlib import Path
from typing import Any

import ggpy as gg
from ggpy.formats import Checkpoint, tokenizer_json, tokenizer_source
from ggpy.formats.files import read_text
from ggpy.llm import architectures, saving


def identify(source: str, tokenizer: str | None) -> dict[str, Any]:
    checkpoint, _ = architectures.open_checkpoint(source)
    parts = _tokenizer_parts(checkpoint, tokenizer)
    digests = {
        name: hashlib.sha256(json.dumps(x).encode()).hexdigest() for name, x in parts.items()
    }
    return {"model": saving.identify(checkpoint), "tokenizer": digests}


def _tokenizer_parts(checkpoint: Checkpoint, source: str | None) -> dict[str, Any]:
    try:
        found = tokenizer_source.find(checkpoint, source)
        if isinstance(found, Path):
            config = tokenizer_json.read_config(found.parent)
            specials = sorted(config.special_tokens.items())
            return {"tokens": read_text(found), "roles": specials, "chat_template": config.template}
    except gg.FileError:  # rows of ids need none, and the others will say this
        return {}
    if found is None:
        return {}
    own = {name: x for name, x in vars(found).items() if name not in ("path", "name")}
    return own | {"roles": sorted(found.roles.items())}
