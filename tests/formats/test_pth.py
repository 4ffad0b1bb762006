import zipfile

import ml_dtypes
import numpy as np
import pytest

import ggpy as gg
from ggpy.formats import encodings, torch_archive
from ggpy.llm import reading
from tests.formats.pth_writer import call, plain, view, write_archive, write_pth
from tests.llm import tiny_rwkv

STORAGE = np.arange(24, dtype=np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_views_of_one_storage_come_out_with_their_own_values(tmp_path, dtype):
    storage = STORAGE.astype(dtype)
    entries = {"rows": view("0", storage, 6, (2, 3), (3, 1))}
    entries["columns"] = view("0", storage, 1, (2, 4), (1, 6))
    tensors = torch_archive.read(write_archive(tmp_path / "a.pth", entries, {"0": storage}))
    assert encodings.to_f32(tensors["rows"]).tolist() == [[6, 7, 8], [9, 10, 11]]
    assert encodings.to_f32(tensors["columns"]).tolist() == [[1, 7, 13, 19], [2, 8, 14, 20]]


def test_a_function_that_the_file_names_is_refused_and_not_called(tmp_path):
    folder = tmp_path / "made"
    path = write_archive(tmp_path / "a.pth", {"w": call("os", "mkdir", plain(str(folder)))}, {})
    with pytest.raises(gg.FileError, match=r"names 'os\.mkdir'.*runs no code"):
        reading.read(path)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (view("0", STORAGE, 20, (2, 3), (3, 1)), "'w' does not fit its storage"),
        (view("0", STORAGE, -1, (2, 3), (3, 1)), "'w' does not fit its storage"),
        (view("0", STORAGE, 0, (2, 3), (-3, 1)), "'w' does not fit its storage"),
        (view("1", STORAGE, 0, (2, 3), (3, 1)), "'w' does not fit its storage"),
        (view("0", STORAGE, 0, (2**20, 2**20), (0, 0)), "'w' has the impossible shape"),
        (view("0", np.arange(3), 0, (3,), (1,)), "torch.LongStorage"),
        (plain("cuda fp16"), "'w' is not a tensor"),
        (b"Nr\xff\xff\xff\x7f", "is not a tensor"),
        (view("0", STORAGE, 0, (2, 3), (3, 1)), "none of rwkv4, rwkv5"),
    ],
    ids=range(9),
)
def test_an_entry_that_cannot_be_used_is_named(tmp_path, entry, message):
    with pytest.raises(gg.FileError, match=message):
        reading.read(write_archive(tmp_path / "a.pth", {"w": entry}, {"0": STORAGE}))


def test_a_compressed_or_truncated_archive_is_refused(tmp_path):
    with pytest.raises(gg.FileError, match="compressed"):
        reading.read(write_archive(tmp_path / "a.pth", {}, {}, zipfile.ZIP_DEFLATED))
    path = write_pth(tmp_path / "a.pth", {"w": STORAGE})
    data = path.read_bytes()
    for size in range(4, len(data), 7):
        path.write_bytes(data[:size])
        with pytest.raises(gg.FileError, match=r"a\.pth: truncated"):
            reading.read(path)


@pytest.mark.parametrize("version", ["6", "7"])
def test_names_axes_and_settings_are_those_of_a_gguf_for_llama_cpp(tmp_path, shared, version):
    ours = reading.read(write_pth(tmp_path / "a.pth", tiny_rwkv.checkpoint(version)))
    theirs = reading.read(shared / "models" / "gguf" / f"rwkv{version}.gguf")

    def axes(checkpoint):
        tensors = checkpoint.tensors.items()
        return {name: len(x.shape) for name, x in tensors if not name.startswith("blk.2.")}

    assert (ours.architecture, axes(ours)) == (theirs.architecture, axes(theirs))
    keys = {key for key in theirs.settings.values if key.startswith(theirs.architecture)}
    assert {f"{ours.architecture}.{key}" for key in ours.settings.values} == keys
