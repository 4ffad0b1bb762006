"""What the architectures refuse, and what depends on how they are loaded."""

import logging

import pytest

import ggpy as gg
from ggpy import llm
from ggpy.formats.encodings import to_f32
from ggpy.llm import reading, registry
from ggpy.llm.convert.conversion import convert
from ggpy.llm.distributed.partition import layer_contents, partition
from ggpy.llm.layers.loader import Loader
from tests.formats.writers import write_folder, write_gguf
from tests.llm.architectures import folders
from tests.llm.architectures.cases import CASES, MSCALE
from tests.llm.architectures.folders import COLUMNS, TOKENS, worst_error
from tests.llm.architectures.test_logits import load


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen2", "dual_chunk_attention_config", {"chunk_size": 8}),
        ("qwen3", "final_logit_softcapping", 30.0),
        ("qwen3", "layer_types", ["sliding_attention"] * 2),
        ("mistral", "sliding_window", -1),
        ("phi3-long", "rope_scaling", {"type": "longrope", "long_factor": [1.0]}),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "hidden_activation", "silu"),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "per_layer_config", {"0": {"head_dim": 8}}),
        ("gemma4", "num_kv_shared_layers", 5),
        ("gpt-oss", "quantization_config", {"quant_method": "bitsandbytes"}),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "activation_function", "relu"),
        ("mamba2", "time_step_limit", [0.0, 0.1]),
        ("nemotron-h", "hybrid_override_pattern", "M-?M"),
        ("nemotron-h", "mlp_hidden_act", "silu"),
        ("lfm2", "layer_types", ["conv", "sliding_attention", "conv"]),
        ("lfm2-moe", "use_expert_bias", False),
        ("deepseek-v3", "scoring_func", "softmax"),
        ("deepseek-v3", "rope_interleave", False),
        ("deepseek-v3", "rope_scaling", MSCALE | {"mscale": 0.5}),
    ],
)
def test_a_setting_that_would_change_the_logits_is_named(tmp_path, name, key, value):
    with pytest.raises(gg.FileError, match=rf"{key}\S* is"):
        load(folders.write(tmp_path, name, **{key: value}))


@pytest.mark.parametrize("changes", [{"n_group": 3}, {"n_group": 20}, {"topk_group": 6}])
def test_experts_must_fill_their_groups(tmp_path, changes):
    with pytest.raises(gg.FileError, match=r"expert_group_\w*count is"):
        load(folders.write(tmp_path, "deepseek-v3", **changes))


def test_the_mtp_layer_in_deepseeks_folder_is_skipped(tmp_path):
    shapes, expected = folders.stored("deepseek-v3")
    weights = folders.random_weights(shapes | {"model.layers.2.eh_proj.weight": (64, 128)})
    folder = write_folder(tmp_path, CASES["deepseek-v3"].config, weights)
    logits = load(folder, fuse=False).logits(TOKENS[:4])
    assert worst_error(logits[:, COLUMNS], expected[:4]) < 1e-8


def test_an_unknown_architecture_gets_the_known_ones_and_the_tutorial(tmp_path):
    write_folder(tmp_path, {"model_type": "novel"}, {})
    with pytest.raises(gg.FileError, match=r"'novel'; .*gemma3, .*qwen3, .*adding-an-architecture"):
        llm.load(tmp_path, "numpy")


@pytest.mark.parametrize("name", ["qwen2", "mistral"])
def test_a_registered_build_gets_a_built_in_folder_as_it_is(tmp_path, monkeypatch, name):
    def build(file):
        raise LookupError(file.settings.size("hidden_size"), "model.norm.weight" in file)

    monkeypatch.setattr(registry, "registered", {name: build})
    with pytest.raises(LookupError, match="64, True"):
        llm.load(folders.write(tmp_path, name), "numpy")


def test_ollamas_gemma_3_gets_the_scaling_that_its_file_leaves_out(tmp_path):
    source = reading.read(folders.write(tmp_path / "model", "gemma3-vision"))
    settings = {key: x for key, x in source.settings.values.items() if "rope" not in key}
    settings |= {"rope.global.freq_base": 5000.0, "rope.local.freq_base": 100.0}
    tensors = {name: to_f32(x) for name, x in source.tensors.items()}
    tensors["v.blk.0.attn_q.weight"] = tensors["output_norm.weight"]
    path = write_gguf(tmp_path / "a", "gemma3", settings | {"context_length": 131072}, tensors)
    logits = load(path, fuse=False).logits(TOKENS)
    assert worst_error(logits[:, COLUMNS], folders.stored("gemma3-vision")[1]) < 1e-8


def test_an_early_deepseek_gguf_has_one_matrix_for_keys_and_values(tmp_path):
    checkpoint = reading.read(folders.write(tmp_path / "model", "deepseek-v3"))
    tensors = {name: to_f32(x) for name, x in checkpoint.tensors.items()}
    weights, expected = folders.stored("deepseek-v3")
    for at in range(2):
        name = f"model.layers.{at}.self_attn.kv_b_proj.weight"
        tensors[f"blk.{at}.attn_kv_b.weight"] = folders.random_weight(name, weights[name])
        del tensors[f"blk.{at}.attn_k_b.weight"], tensors[f"blk.{at}.attn_v_b.weight"]
    settings = {key: x for key, x in checkpoint.settings.values.items() if "_mla" not in key}
    settings |= {"attention.key_length": 40, "attention.value_length": 20}
    path = write_gguf(
        tmp_path / "a", "deepseek2", settings | {"attention.head_count_kv": 4}, tensors
    )
    for source in (path, convert(path, tmp_path / "b", "f32")):
        assert worst_error(load(source, fuse=False).logits(TOKENS)[:, COLUMNS], expected) < 1e-8


def test_a_context_beyond_the_learned_positions_is_refused(tmp_path):
    with pytest.raises(gg.Error, match="only 256 positions"):
        load(folders.write(tmp_path, "gpt2"), context=257)


def test_conversion_warns_of_what_llama_cpp_ignores(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        convert(folders.write(tmp_path / "model", "mistral-window"), tmp_path)
    assert "llama.cpp ignores attention.sliding_window = 12" in caplog.text


def test_mxfp4_experts_stay_as_they_are(tmp_path):
    folder = folders.write(tmp_path / "model", "gpt-oss")
    for source in (folder, convert(folder, tmp_path)):
        tensors = reading.read(source).tensors
        assert {x.dtype for name, x in tensors.items() if "_exps.weight" in name} == {"mxfp4"}


def test_layers_that_share_a_cache_stay_in_one_stage(tmp_path):
    checkpoint, build = reading.open_checkpoint(folders.write(tmp_path, "gemma4"))
    loader = Loader(checkpoint, exact=True)
    contents = layer_contents(build(loader), loader.pools)
    assert partition(contents, 2) == [range(1), range(1, 5)]
    with pytest.raises(gg.Error, match="allow 2 stages"):
        partition(contents, 3)


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss"])
def test_quantised_caches_stay_near_the_logits(tmp_path, name):
    logits = load(folders.write(tmp_path, name), kv_dtype="q8_0", fuse=False).logits(TOKENS)
    assert 1e-8 < worst_error(logits[:8, COLUMNS], folders.stored(name)[1][:8]) < 0.05
