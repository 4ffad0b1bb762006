"""Models load, and convert, in each layout that their publishers save."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import ggpy as gg
from ggpy import llm
from ggpy.llm import reading
from ggpy.llm.convert.conversion import convert
from tests.formats.pth_writer import view, write_archive, write_bin_folder
from tests.formats.writers import Type, write_folder
from tests.llm import hybrids, published
from tests.llm.hybrid_logits import true_logits
from tests.llm.published import DECODERS, renamed
from tests.llm.tiny import TOKENS
from tests.measures import nmse

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def logits(source):
    return llm.load(source, "numpy", precision="exact").logits(TOKENS)


def assert_loads_and_converts(source, expected):
    assert nmse(logits(source), expected) < 1e-8
    converted = convert(source, source.parent / "converted.gguf", "f32")
    assert nmse(logits(converted), expected) < 1e-8
    return converted


@pytest.mark.parametrize("architecture", DECODERS)
def test_pytorch_shards_give_the_true_logits(tmp_path, architecture):
    config, weights, expected = published.decoder(tmp_path, architecture)
    assert_loads_and_converts(write_bin_folder(tmp_path / "bin", config, weights, 2), expected)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_pytorch_file_may_be_named_in_place_of_its_folder(tmp_path, shards):
    config, weights, expected = published.decoder(tmp_path, "llama")
    write_folder(tmp_path / "both", config, weights | {HEAD: -weights[HEAD]})
    folder = write_bin_folder(tmp_path / "both", config, weights, shards)
    assert nmse(logits(max(folder.glob("*.bin"))), expected) < 1e-8
    assert nmse(logits(folder), -expected) < 1e-8  # safetensors come first, as in transformers


def test_tied_weights_that_share_a_storage_are_held_once(tmp_path):
    config, weights, expected = published.decoder(tmp_path, "llama", tied=True)
    entries = {
        name: view(name, x, 0, x.shape, tuple(step // 4 for step in x.strides))
        for name, x in weights.items()
    }
    folder = write_bin_folder(tmp_path / "bin", config, {})
    write_archive(folder / "pytorch_model.bin", entries | {HEAD: entries[EMBEDDING]}, weights)
    converted = assert_loads_and_converts(folder, expected)
    assert "output.weight" not in reading.read(converted).tensors


def test_the_format_of_pytorch_before_zip_files_is_named(tmp_path):
    folder = write_bin_folder(tmp_path, {"model_type": "llama"}, {})
    (folder / "pytorch_model.bin").write_bytes(b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.")
    with pytest.raises(gg.FileError, match=r"PyTorch before 1\.6"):
        logits(folder)


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "kimi-linear"])
def test_a_tied_matrix_may_be_stored_under_either_name_or_both(tmp_path, architecture):
    config, weights, expected = published.decoder(tmp_path, architecture, tied=True)
    table = weights.pop(EMBEDDING)
    # transformers does not tie two that differ.
    ways = [(1, {}), (1, {EMBEDDING: table}), (-1, {EMBEDDING: table})]
    for index, (sign, others) in enumerate(ways):
        stored = {HEAD: sign * table} | others
        folder = write_folder(tmp_path / str(index), config, weights | stored)
        assert nmse(logits(folder), sign * expected) < 1e-8


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
@pytest.mark.parametrize(
    ("body", "head"),
    [
        ("", ""),
        ("model.language_model.", ""),
        ("language_model.model.", "language_model."),
        ("model.language_model.language_model.", ""),
        ("_orig_mod.model.", "_orig_mod."),
    ],
)
def test_tensors_are_found_under_any_prefix_and_beside_rope_buffers(
    tmp_path, architecture, body, head
):
    config, weights, expected = published.decoder(tmp_path, architecture)
    buffers = ["model.rotary_emb.inv_freq", "model.layers.1.self_attn.rotary_emb.inv_freq"]
    weights |= dict.fromkeys(buffers, np.ones(8, np.float32))
    weights = renamed(weights, (r"^model\.", body), ("^(?=lm_head)", head))
    assert nmse(logits(write_folder(tmp_path / "model", config, weights)), expected) < 1e-8


def test_a_tensor_under_two_prefixes_is_refused(tmp_path):
    config, weights, _ = published.decoder(tmp_path, "llama")
    weights["norm.weight"] = weights["model.norm.weight"]
    with pytest.raises(gg.FileError, match="has the same place as"):
        logits(write_folder(tmp_path / "model", config, weights))


def test_the_index_or_the_config_says_which_weight_files_count(tmp_path):
    config, weights, expected = published.decoder(tmp_path, "llama")
    folder = write_folder(tmp_path / "model", config, weights, shards=2)
    save_file(weights | {HEAD: -weights[HEAD]}, folder / "consolidated.safetensors")
    assert nmse(logits(folder), expected) < 1e-8
    index = folder / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"] | {HEAD: "consolidated.safetensors"}
    index.write_text(json.dumps({"weight_map": places}))
    assert nmse(logits(folder), -expected) < 1e-8
    write_folder(folder, config | {"transformers_weights": "consolidated.safetensors"}, weights)
    assert nmse(logits(folder), -expected) < 1e-8


@pytest.mark.parametrize("architecture", hybrids.CONFIGS)
def test_what_mlx_lm_saves_gives_the_true_logits(tmp_path, architecture):
    config, weights, expected = published.decoder(tmp_path, architecture)
    folder = write_folder(tmp_path / "mlx", config, published.as_mlx(config, weights))
    assert_loads_and_converts(folder, expected)


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe", "qwen3next"])
def test_a_blob_from_ollama_gives_the_true_logits(tmp_path, architecture):
    config, weights, expected = published.decoder(tmp_path, architecture)
    path = hybrids.write(tmp_path, config, weights, published.as_ollama)
    converted = assert_loads_and_converts(path.rename(tmp_path / "sha256-0a1b"), expected)
    fields = gguf.GGUFReader(converted).fields
    assert fields[f"{architecture}.attention.head_count_kv"].contents() == 1
    if architecture != "qwen3next":
        assert fields[f"{architecture}.rope.dimension_sections"].contents() == [3, 3, 2, 0]


def test_value_heads_that_ollama_left_in_groups_are_read_so(tmp_path):
    config, weights = hybrids.make("qwen35")

    def grouped(settings, tensors):
        settings["ssm.v_head_reordered"] = False
        for index in (0, 2):
            source, block = f"model.layers.{index}.linear_attn", f"blk.{index}"
            names = {"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z", "ssm_out": "out_proj"}
            names |= {"ssm_beta": "in_proj_b", "ssm_alpha": "in_proj_a", "ssm_conv1d": "conv1d"}
            for name, own in names.items():
                tensors[f"{block}.{name}.weight"] = weights[f"{source}.{own}.weight"].squeeze()
            tensors[f"{block}.ssm_a"] = -np.exp(weights[f"{source}.A_log"])
            tensors[f"{block}.ssm_dt.bias"] = weights[f"{source}.dt_bias"]

    path = hybrids.write(tmp_path, config, weights, grouped)
    assert nmse(logits(path), true_logits(config, weights, TOKENS)) < 1e-8
    with pytest.raises(gg.FileError, match="v_head_reordered is False"):
        convert(path, tmp_path / "out.gguf")


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_joined_projections_of_a_delta_net_give_the_true_logits(tmp_path, architecture):
    config, weights, expected = published.decoder(tmp_path, architecture)
    assert_loads_and_converts(hybrids.write(tmp_path, config, weights, published.joined), expected)


def test_joined_projections_may_be_quantised(tmp_path):
    def quantise(settings, tensors):
        for name, tensor in tensors.items():
            if any(part in name for part in ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")):
                tensors[name] = (gguf.quantize(tensor, Type.Q4_0), Type.Q4_0)

    source = hybrids.make("qwen35")
    expected = logits(hybrids.write(tmp_path, *source, quantise))
    found = logits(hybrids.write(tmp_path, *source, published.joined, quantise))
    assert nmse(found, expected) < 1e-8


@pytest.mark.parametrize("saver", ["fla", "early fla", "mlx-lm"])
def test_rwkv7_from_fla_gives_the_true_logits(tmp_path, saver):
    config, weights, expected = published.fla(saver)
    converted = assert_loads_and_converts(write_folder(tmp_path / "fla", config, weights), expected)
    assert reading.read(converted).tensors["blk.0.time_mix_ln.bias"].shape == (64,)


@pytest.mark.parametrize("version", ["4", "5.2", "6"])
def test_earlier_rwkv_for_transformers_gives_the_true_logits(tmp_path, version):
    config, weights, expected = published.rwkv(version)
    folder = write_bin_folder(tmp_path / "rwkv", config, weights)
    assert nmse(logits(folder), expected) < 1e-8
    assert reading.read(folder).architecture == f"rwkv{version[0]}"
