"""The hybrid models against transformers, and against libllama 9222 in the folder GGPY_GGML_LIB."""

import os
from pathlib import Path

import pytest

from tests.formats.writers import write_folder
from tests.llm import hybrids, libllama
from tests.llm.hybrid_logits import true_logits
from tests.llm.hybrids import CONFIGS, LAYOUTS
from tests.llm.models.test_against_transformers import (
    transformers as transformers,
    true_logits as peer_logits,
)
from tests.llm.models.test_hybrids import YARN, load
from tests.llm.tiny import TOKENS
from tests.measures import nmse

pytestmark = pytest.mark.peer


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        *((architecture, {}) for architecture in CONFIGS),
        ("qwen35", {"rms_norm_eps": 1e-2}),
        ("qwen3next", {"rope_parameters": CONFIGS["qwen3next"]["rope_parameters"] | YARN}),
        ("kimi-linear", {"q_lora_rank": 24, "rms_norm_eps": 1e-2}),
    ],
)
def test_what_transformers_saves_has_its_logits(
    transformers, tmp_path, backend, architecture, changes
):
    config, weights = hybrids.make(architecture, **changes)
    source = write_folder(tmp_path / "source", config, weights)
    peer = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32").eval()
    expected = peer_logits(peer, TOKENS)
    assert nmse(true_logits(config, weights, TOKENS), expected) < 1e-8
    peer.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    assert nmse(load(tmp_path / "saved", backend).logits(TOKENS), expected) < 1e-8


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_a_model_with_a_vision_tower_has_the_same_logits_on_text(
    transformers, tmp_path, architecture
):
    text = dict(CONFIGS[architecture])
    kind = text.pop("model_type").removesuffix("_text")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    transformers.set_seed(0)
    peer = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, weight in peer.named_parameters():
        weight.data.normal_(float(name.endswith("linear_attn.norm.weight")), 0.125)
    peer.save_pretrained(tmp_path)
    assert nmse(load(tmp_path).logits(TOKENS), peer_logits(peer, TOKENS)) < 1e-8


# This release reads neither fused QKV in these models nor three RoPE sections.
@pytest.mark.parametrize("layout", [*CONFIGS, *(name for name in LAYOUTS if "qkv" not in name)])
def test_llama_cpp_finds_the_true_logits_in_each_translated_layout(tmp_path, layout):
    folder = Path(os.environ.get("GGPY_GGML_LIB", ""))
    if not (folder / "libllama.so").exists():
        pytest.skip("no libllama; set GGPY_GGML_LIB to the folder that holds libllama.so")
    architecture, *changes = LAYOUTS.get(layout, [layout])
    config, weights = hybrids.make(architecture)
    logits = libllama.logits(folder, hybrids.write(tmp_path, config, weights, *changes), TOKENS)
    assert nmse(logits, true_logits(config, weights, TOKENS)) < 1e-8
