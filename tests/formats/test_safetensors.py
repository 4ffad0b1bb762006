import json

import ml_dtypes
import numpy as np
import pytest

import ggpy as gg
from ggpy.formats import encodings
from ggpy.llm import reading
from tests.formats.writers import write_folder

VALUES = np.random.default_rng(0).standard_normal((3, 8), dtype=np.float32)
TENSORS = {"a": VALUES, "b": VALUES.astype(np.float16), "c": VALUES.astype(ml_dtypes.bfloat16)}
CONFIG = {"model_type": "toy", "eos_token_id": 2, "note": "é"}


@pytest.mark.parametrize("shards", [1, 2])
def test_a_folder_or_any_of_its_weight_files_gives_all_the_tensors(tmp_path, shards):
    write_folder(tmp_path, CONFIG, TENSORS, shards)
    for source in (tmp_path, *tmp_path.glob("*.safetensors")):
        tensors = reading.read(source).tensors
        for name, expected in TENSORS.items():
            array = encodings.float_view(tensors[name])
            assert (array.dtype, array.tobytes()) == (expected.dtype, expected.tobytes())


def test_end_tokens_come_from_both_configs(tmp_path):
    write_folder(tmp_path, CONFIG, TENSORS)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert reading.read(tmp_path).stop_tokens == {2, 5, 6}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    write_folder(tmp_path, CONFIG, TENSORS)
    text = json.dumps(CONFIG, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert reading.read(tmp_path).settings.values == CONFIG


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{", "config.json: not valid JSON"),
        ("config.json", "[]", "config.json: expected a JSON object"),
        ("config.json", "{}", "model_type is missing"),
        ("model.safetensors.index.json", None, "found neither"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../a"}}', "not the name of a file"),
        ("model.safetensors.index.json", r'{"weight_map": {"a": "\ud800"}}', "no file can have"),
        ("model.safetensors.index.json", r'{"weight_map": {"a": "\u0000"}}', "no file can have"),
        ("model-00002-of-00002.safetensors", None, "00002.safetensors: No such file"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, file, content, message):
    write_folder(tmp_path, CONFIG, TENSORS, shards=2)
    (tmp_path / file).unlink()
    if content is not None:
        (tmp_path / file).write_text(content)
    with pytest.raises(gg.FileError, match=message):
        reading.read(tmp_path)


def test_truncated_weights_are_refused(tmp_path):
    path = write_folder(tmp_path, CONFIG, TENSORS) / "model.safetensors"
    data = path.read_bytes()
    for size in (4, 50, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(gg.FileError, match=r"model\.safetensors: truncated"):
            reading.read(tmp_path)
