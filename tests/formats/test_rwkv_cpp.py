import numpy as np
import pytest

import ggpy as gg
from ggpy.formats import encodings
from ggpy.llm import reading
from tests.formats.writers import write_rwkv_cpp

TENSORS = {
    "emb.weight": np.arange(24, dtype=np.float16).reshape(3, 8),
    "blocks.0.att.time_faaaa": np.arange(8, dtype=np.float32).reshape(2, 4, 1),
    "blocks.0.att.ln_x.weight": np.ones(8, np.float32),
    "blocks.0.ln1.weight": np.ones(8, np.float32),
    "blocks.0.ffn.key.weight": np.ones((2, 8), np.float16),
}


def test_misaligned_tensors_come_out_aligned_under_their_gguf_names(tmp_path):
    checkpoint = reading.read(write_rwkv_cpp(tmp_path / "a.bin", 3, 8, 1, TENSORS))
    assert checkpoint.architecture == "rwkv5"
    assert checkpoint.settings.size("wkv.head_size") == 4
    assert not checkpoint.tokens_are_bytes
    for name, stored in zip(["token_embd.weight", "blk.0.time_mix_first.weight"], TENSORS.values()):
        array = encodings.float_view(checkpoint.tensors[name])
        np.testing.assert_array_equal(array, stored.squeeze(), strict=True)
        assert array.flags.aligned


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = write_rwkv_cpp(tmp_path / "a.bin", 3, 8, 1, TENSORS)
    data = path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(gg.FileError, match=r"a\.bin"):
            reading.read(path)


@pytest.mark.parametrize(
    ("version", "kind", "message"),
    [(100, 2, "'w' is quantised in version 100"), (101, 5, "'w' .* type 5"), (7, 2, "version 7")],
)
def test_retired_layouts_are_refused(tmp_path, version, kind, message):
    tensors = TENSORS | {"w": ((1, 32), kind, bytes(18))}
    with pytest.raises(gg.FileError, match=message):
        reading.read(write_rwkv_cpp(tmp_path / "a.bin", 3, 8, 1, tensors, version))


def test_each_version_is_told_from_its_tensors(shared):
    paths = sorted((shared / "models" / "rwkv.cpp").glob("tiny-rwkv-*.bin"))
    assert len(paths) == 6
    for path in paths:
        assert reading.read(path).architecture == f"rwkv{path.name.split('-')[2][0]}"
