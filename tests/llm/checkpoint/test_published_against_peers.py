"""Published layouts against transformers, and their conversions against libllama."""

import os
from pathlib import Path

import pytest

from ggpy.llm.convert.conversion import convert
from tests.formats.writers import write_folder
from tests.llm import hybrids, libllama, published
from tests.llm.checkpoint.test_published import logits
from tests.llm.models.test_against_transformers import (
    transformers as transformers,
    true_logits as peer_logits,
)
from tests.llm.tiny import TOKENS
from tests.measures import nmse

pytestmark = pytest.mark.peer


@pytest.mark.parametrize("architecture", [*published.DECODERS, "rwkv"])
def test_a_state_dict_that_torch_saved_has_transformers_logits(
    transformers, tmp_path, architecture
):
    import torch

    config, weights, _ = (
        published.rwkv("4")
        if architecture == "rwkv"
        else published.decoder(tmp_path, architecture, tied=True)
    )
    source = write_folder(tmp_path / "source", config, weights)
    peer = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32").eval()
    peer.config.save_pretrained(tmp_path / "saved")
    torch.save(peer.state_dict(), tmp_path / "saved" / "pytorch_model.bin")
    assert nmse(logits(tmp_path / "saved"), peer_logits(peer, TOKENS)) < 1e-8


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {}, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "max_position_embeddings": 64},
        {
            "rope_scaling": {
                "type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 512,
            },
            "original_max_position_embeddings": 32,
        },
    ],
)
def test_rope_settings_in_odd_places_give_transformers_logits(transformers, tmp_path, changes):
    config, weights, _ = published.decoder(tmp_path, "llama")
    source = write_folder(tmp_path / "source", config | changes, weights)
    peer = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32").eval()
    assert nmse(logits(source), peer_logits(peer, TOKENS)) < 1e-8


@pytest.mark.parametrize(
    "name", ["fla", "rwkv6", "kimi-linear", "qwen35", "qwen35moe", "qwen3next"]
)
def test_llama_cpp_finds_the_true_logits_in_a_converted_layout(tmp_path, name):
    folder = Path(os.environ.get("GGPY_GGML_LIB", ""))
    if not (folder / "libllama.so").exists():
        pytest.skip("no libllama; set GGPY_GGML_LIB to the folder that holds libllama.so")
    if name in hybrids.CONFIGS:
        config, weights, expected = published.decoder(tmp_path, name, tied=True)
    else:
        config, weights, expected = published.fla() if name == "fla" else published.rwkv("6")
    if name.startswith("qwen"):
        layouts = [published.as_ollama] + [published.joined] * (name != "qwen3next")
        source = hybrids.write(tmp_path, config, weights, *layouts)
    else:
        source = write_folder(tmp_path / "source", config, weights)
    path = convert(source, tmp_path / "converted.gguf", "f32")
    assert nmse(libllama.logits(folder, path, TOKENS), expected) < 1e-8
