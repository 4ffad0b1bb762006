"""Converted files hold the source's model, its tokenizer and llama.cpp's types."""

import functools
import json
import tracemalloc
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm import reading
from ggpy.llm.convert.conversion import convert
from ggpy.llm.tokenizer.readers import tokenizer_json
from tests.formats.pth_writer import write_pth
from tests.formats.writers import write_folder
from tests.llm import hybrids, tiny, tiny_rwkv, vocabularies
from tests.llm.hybrid_logits import true_logits
from tests.llm.tiny import TOKENS
from tests.llm.vocabularies import tokenizer_of
from tests.measures import nmse
from tests.tools.test_perplexity import ggpy_output

SAMPLE = Path(__file__).parents[1] / "converted-v1.gguf"  # tiny.llama(), as q8_0, by ggpy 0.1
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def llama(folder):
    settings, weights = tiny.llama(biases=True, head_size=32, **{"rope.scaling.factor": 2.0})
    scaling = {"rope_type": "linear", "factor": 2.0}
    source = tiny.write_llama_folder(folder / "llama", settings, weights, rope_scaling=scaling)
    return tiny.write_tokenizer(source), tiny.llama_logits(settings, weights, TOKENS, neox=True)


def hybrid(architecture, folder):
    config, weights = hybrids.make(architecture)
    return write_folder(folder / "hybrid", config, weights), true_logits(config, weights, TOKENS)


def rwkv(version, folder):
    weights = tiny_rwkv.checkpoint(version)
    return write_pth(folder / "rwkv.pth", weights), tiny_rwkv.logits(version, weights, TOKENS)


# Each writes a model, and returns its path and its true logits.
SOURCES = {"llama": llama} | {name: functools.partial(hybrid, name) for name in hybrids.CONFIGS}
SOURCES["rwkv6"] = functools.partial(rwkv, "6")


def logits(path):
    return llm.load(path, "numpy", precision="exact").logits(TOKENS)


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", SOURCES)
def test_a_converted_model_has_the_true_logits(tmp_path, name):
    source, expected = SOURCES[name](tmp_path)
    assert nmse(logits(convert(source, tmp_path / "out.gguf", "f32")), expected) < 1e-8


@pytest.mark.parametrize("name", ["6v0-3m-Q5_1", "7v0-834K-FP16"])
def test_auto_loses_nothing_of_an_rwkv_cpp_file(shared, tmp_path, name):
    source = shared / "models" / "rwkv.cpp" / f"tiny-rwkv-{name}.bin"
    path = convert(source, tmp_path)
    assert path.stat().st_size < 1.2 * source.stat().st_size
    assert nmse(logits(path), logits(source)) < 1e-8
    assert tokenizer_of(path).encode("é\\n\n") == list("é\\n\n".encode())


@pytest.mark.parametrize(
    ("outtype", "kind", "limit"),
    [("auto", "F16", 1e-5), ("bf16", "BF16", 1e-3), ("q8_0", "Q8_0", 3e-3)],
)
def test_matrices_take_the_type_and_the_rest_stay_f32(tmp_path, outtype, kind, limit):
    source, true = tiny.write(tmp_path, "rwkv7")
    path = convert(source, tmp_path / "{ftype}.gguf", outtype)
    assert path.name == f"{kind.lower()}.gguf"
    found = types(path)
    assert found["output.weight"] == found["blk.1.time_mix_key.weight"] == kind
    for name in ("attn_norm", "time_mix_lerp_fused", "time_mix_w1"):
        assert found[f"blk.1.{name}.weight"] == "F32"
    assert found["blk.1.time_mix_a2.weight"] == kind.replace("Q8_0", "F16")  # its rows are short
    assert nmse(logits(path), true(TOKENS)) < limit


def test_auto_keeps_bf16(tmp_path):
    settings, weights = tiny.llama()
    weights = {name: each.astype(ml_dtypes.bfloat16) for name, each in weights.items()}
    path = convert(tiny.write_llama_folder(tmp_path / "tiny", settings, weights), tmp_path)
    assert (path.name, types(path)["output.weight"]) == ("tiny-bf16.gguf", "BF16")


def test_the_command_writes_a_file_that_chats_like_its_source(tmp_path):
    source, _ = llama(tmp_path)
    path = ggpy_output("convert", source, "--outtype", "f32", "-o", tmp_path / "out.gguf").strip()
    flags = ["-p", "ab é", "-n", 12, "--temp", 0, "-b", "numpy", "--precision", "exact"]
    assert ggpy_output("run", "-m", path, "--raw", *flags) == ggpy_output(
        "run", "-m", source, "--raw", *flags
    )
    assert ggpy_output("run", "-m", path, *flags).strip()
    assert tokenizer_of(path).chat_template.source == tiny.TEMPLATE


def test_a_file_converted_by_the_first_release_still_loads():
    model = llm.load(SAMPLE, "numpy", precision="exact")
    assert nmse(model.logits(TOKENS), tiny.llama_logits(*tiny.llama(), TOKENS, neox=True)) < 3e-3
    assert model.tokenizer.encode("a bé</s>") == [262, 259, 260, *"é".encode(), 263]
    assert model.tokenizer.chat_template.render([{"role": "user", "content": "a"}]) == (
        "[user]a</s>[assistant]"
    )


def write_byte_pairs(folder, pattern=QWEN2, **changes):
    values = vocabularies.byte_pairs("a 12", "")
    tokens = values["tokens"][:-4]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    description = {
        "added_tokens": [{"id": len(tokens), "content": "<x>", "special": False}],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [split, byte_level | {"use_regex": False}],
        },
        "model": {
            "type": "BPE",
            "vocab": {text: token for token, text in enumerate(tokens)},
            "merges": [pair.split() for pair in values["merges"]],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(description | changes))
    return folder / "tokenizer.json"


def test_byte_pairs_are_named_by_their_pattern_padded_and_given_the_models_end_tokens(tmp_path):
    source = tiny.write_llama_folder(tmp_path / "model", *tiny.llama(), eos_token_id=[3, 5])
    write_byte_pairs(source)
    path = convert(source, tmp_path)
    values = reading.read(path).settings.values
    assert values["tokenizer.ggml.pre"] == "qwen2"
    assert values["tokenizer.ggml.token_type"][261:] == [1, 4, 5]
    assert tokenizer_of(path).encode("a 12<x>") == [*b"a 12", 262]
    assert tokenizer_of(path).stop_tokens == {3, 5}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pattern": QWEN2.replace(r"|\p{N}|", r"|\p{N}{2}|")}, "this pre-tokenizer"),
        ({"normalizer": {"type": "Lowercase"}}, "this normalizer"),
        ({"post_processor": {"type": "RobertaProcessing"}}, "this post-processor"),
        ({"model": {"type": "Unigram"}}, "this model"),
        ({"model": 3}, "not a usable tokenizer"),
        ({"added_tokens": [{"id": 2**40, "content": "x"}]}, "numbered from 0"),
    ],
)
def test_a_tokenizer_json_with_no_gguf_form_is_refused(tmp_path, changes, message):
    with pytest.raises(gg.FileError, match=message):
        tokenizer_json.read(write_byte_pairs(tmp_path, **changes))


def test_a_world_vocabulary_can_be_added_if_it_fits(tmp_path):
    source, _ = tiny.write(tmp_path, "rwkv7")
    path = convert(
        source, tmp_path / "out.gguf", tokenizer=vocabularies.world_file(tmp_path, ["ab"])
    )
    assert tokenizer_of(path).encode("abc") == [257, ord("c") + 1]
    with pytest.raises(gg.FileError, match="267 tokens, the model only 264"):
        convert(source, path, tokenizer=vocabularies.world_file(tmp_path, list("0123456789")))


def test_an_architecture_that_llama_cpp_lacks_is_refused(shared, tmp_path):
    with pytest.raises(gg.FileError, match="rwkv5 has no GGUF form"):
        convert(shared / "models" / "rwkv.cpp" / "tiny-rwkv-5v2-730K-FP32.bin", tmp_path)
    assert not list(tmp_path.iterdir())


def test_neither_a_source_nor_a_file_of_another_kind_is_overwritten(tmp_path):
    source, _ = tiny.write(tmp_path, "llama")
    (tmp_path / "link.gguf").symlink_to(source)
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for target in before:
        with pytest.raises(gg.FileError, match="name another output"):
            convert(source, target)
    for target in (tmp_path / "absent" / "out.gguf", f"{tmp_path}/absent/"):
        with pytest.raises(gg.FileError, match="cannot be written: No such file"):
            convert(source, target)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_weight_too_large_for_f16_stops_the_conversion_and_the_old_file_stays(tmp_path):
    settings, weights = tiny.llama()
    weights["output.weight"][7, 7] = 7e4
    source = tiny.write_llama_folder(tmp_path / "model", settings, weights)
    path = convert(source, tmp_path / "out.gguf", "bf16")
    before = path.read_bytes()
    with pytest.raises(gg.FileError, match=r"lm_head\.weight' holds 70000.*bf16 or f32"):
        convert(source, path, "f16")
    assert path.read_bytes() == before
    assert set(tmp_path.iterdir()) == {source, path}


@pytest.mark.parametrize("outtype", ["f16", "q8_0"])
def test_a_large_tensor_is_never_held_whole_and_progress_is_reported(
    tmp_path, monkeypatch, outtype
):
    monkeypatch.setattr("ggpy.quantisers.running.CHUNK_VALUES", 1 << 17)
    settings, weights = tiny.llama(tied=True)
    convert(tiny.write_llama_folder(tmp_path / "small", settings, weights), tmp_path, outtype)
    table = weights["token_embd.weight"] = np.tile(weights["token_embd.weight"], (1000, 1))
    source = tiny.write_llama_folder(tmp_path / "model", settings, weights, vocab_size=len(table))
    shares = []
    tracemalloc.start()
    convert(source, tmp_path, outtype, report=lambda done, total: shares.append(done / total))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < table.nbytes / 8
    assert np.diff([0, *shares]).max() < 0.05
    assert shares[-1] == 1
