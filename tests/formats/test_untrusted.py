"""Files that are not what they claim, and odd ones that are."""

import json
import os
import struct
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.formats import torch_archive
from ggpy.formats.files import read_text
from ggpy.llm import reading
from ggpy.llm.tokenizer import JsonTokenizer
from ggpy.llm.tokenizer.chat import template as chat
from ggpy.llm.tokenizer.chat.template import ChatTemplate
from ggpy.system.files import write_text
from tests.formats.pth_writer import plain, view, write_archive
from tests.formats.writers import write_gguf, write_rwkv_cpp
from tests.llm import tiny
from tests.measures import nmse

HELLO = [{"role": "user", "content": "hi"}]
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
PAGE = b"\xef\xbb\xbf\n<!DOCTYPE html>\n<html><title>Sign in</title></html>"
HUGE = 1 << 28


@pytest.mark.parametrize("use", [llm.load, read_text, lambda path: write_text(path, "")])
def test_a_name_that_no_file_can_have_is_refused(tmp_path, use):
    with pytest.raises(gg.FileError, match=r"a\\x00b': no file can have this name"):
        use(tmp_path / "a\0b")
    with pytest.raises(gg.FileError, match=r"~\\x00': no file can have this name"):
        use(Path("~\0"))


@pytest.mark.parametrize(("content", "cause"), [(LFS, "a Git LFS pointer"), (PAGE, "a web page")])
@pytest.mark.parametrize(
    "name", ["a.gguf", "a.pth", "a.sequence", "model.safetensors", "config.json", "tokenizer.json"]
)
def test_what_a_failed_download_leaves_is_named(tmp_path, name, content, cause):
    tiny.write_tokenizer(tiny.write_llama_folder(tmp_path, *tiny.llama()))
    (tmp_path / name).write_bytes(content)
    with pytest.raises(gg.FileError, match=f"{name}: {cause}"):
        model = llm.load(tmp_path / name if name in ("a.gguf", "a.pth") else tmp_path, "numpy")
        model.tokenizer.encode("a")
        model.restore(tmp_path / name)


def assert_refused_cheaply(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(gg.FileError, match=rf"{path.name}: .*{message}"):
            reading.read(path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("after", "offset", "message"),
    [
        (b"GGUF", 4, "16,777,216 of one kind"),
        (b"GGUF", 20, "name has 16,777,216 bytes"),
        (b"toy.sizes", 8, "16,777,216 values"),
        (b"toy.words", 16, "16,777,216 bytes in one string"),
        (b"toy.text", 4, "134,217,728 bytes"),
    ],
)
def test_an_absurd_count_is_refused_even_where_the_file_has_room_for_it(
    tmp_path, after, offset, message
):
    settings = {"sizes": [1, 2], "words": ["a", "b"], "text": "a"}
    path = write_gguf(tmp_path / "a.gguf", "toy", settings, {"w": np.ones(4, np.float32)})
    data = bytearray(path.read_bytes())
    count = HUGE // (2 if after == b"toy.text" else 16)
    struct.pack_into("<Q", data, data.index(after) + len(after) + offset, count)
    path.write_bytes(data)
    os.truncate(path, HUGE)
    assert_refused_cheaply(path, message)


def test_an_absurd_name_in_a_large_rwkv_cpp_file_is_not_read(tmp_path):
    path = write_rwkv_cpp(tmp_path / "a.bin", 1, 1, 1, {})
    path.write_bytes(path.read_bytes() + struct.pack("<4i", 1, HUGE // 2, 0, 1))
    os.truncate(path, HUGE)
    assert_refused_cheaply(path, "134,217,728 bytes")


def test_a_pickle_cannot_have_a_tuple_hashed_without_end(tmp_path):
    doubling = plain(1) + b"q\x01h\x01\x86" * 200  # each tuple holds the one before, twice
    path = write_archive(tmp_path / "a.pth", {"w": b"}" + doubling + b"Ns"}, {})
    assert_refused_cheaply(path, "keys that are not strings")


def test_views_cannot_make_many_copies_of_one_storage(tmp_path):
    storage = np.zeros(1 << 16, np.float32)
    transposed = view("0", storage, 0, (256, 256), (1, 256))
    tied = write_archive(tmp_path / "a.pth", dict.fromkeys("ab", transposed), {"0": storage})
    assert list(torch_archive.read(tied)) == ["a", "b"]
    entries = {str(at): transposed for at in range(200)}
    assert_refused_cheaply(write_archive(tmp_path / "b.pth", entries, {"0": storage}), "overlap")


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("tokenizer.json", '"a": 257', '"a": 4000000000', "the token id 4000000000"),
        ("tokenizer.json", '"id": 263', '"id": 4e9', "the token id 4000000000"),
        ("tokenizer.json", '"ids": [262]', '"ids": [999]', "not in its vocabulary"),
        ("tokenizer_config.json", '"<s>"', json.dumps("\ud800"), "not valid Unicode"),
    ],
)
def test_a_tokenizer_that_would_break_its_library_is_refused(tmp_path, name, old, new, message):
    path = tiny.write_tokenizer(tmp_path) / name
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(gg.FileError, match=f"{name}: .*{message}"):
        JsonTokenizer(tmp_path / "tokenizer.json")


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception.__globals__.keys() }}",
        "{{ (strftime_now | attr('__self__')).sleep }}",
        "{{ cycler.__init__.__globals__ }}",
        "{{ '{0.__class__.__name__}'.format(messages) }}",
        "{{ ('{0.__class__.__name__}' | attr('format'))(messages) }}",
        "{{ messages | map(attribute='__class__.__name__') | join }}",
        "{% include 'other.jinja' %}",
    ],
)
def test_a_chat_template_cannot_reach_python_or_other_files(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.jinja").write_text("other")
    with pytest.raises(gg.Error, match="the chat template failed"):
        ChatTemplate(tmp_path, source, {}).render(HELLO)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for a in range(9999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "end in"),
        ("{{ 9 ** (9 ** 9) > 1 }}", "end in"),
        pytest.param(
            "{{ ('a' * 2**32) | length }}",
            "more than 2 GiB",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the limit"),
        ),
    ],
)
def test_a_chat_template_is_stopped_and_the_next_one_runs(tmp_path, monkeypatch, source, message):
    if message == "end in":
        monkeypatch.setattr(chat, "MOST_SECONDS", 0.2)
    with pytest.raises(gg.Error, match=message):
        ChatTemplate(tmp_path, source, {}).render(HELLO)
    monkeypatch.undo()
    assert ChatTemplate(tmp_path, "{{ messages[0].content }}", {}).render(HELLO) == "hi"


def test_threads_that_share_a_chat_template_each_get_their_own_text(tmp_path):
    template = ChatTemplate(tmp_path, "{{ messages[0].content }}", {})
    texts = [f"é\n\r🦙 {n}" * (1 + n % 3 * 9999) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        chats = ([{"role": "user", "content": text}] for text in texts)
        assert list(pool.map(template.render, chats)) == texts


@pytest.mark.parametrize("alignment", [1, 8, 4096])
def test_tied_shards_at_any_alignment_run_from_any_path(tmp_path, backend, alignment):
    folder = tmp_path / "modèles [2] de Zoë 模型"
    folder.mkdir()
    settings, weights = tiny.llama(tied=True)
    aligned = settings | {"general.alignment": alignment}
    write_gguf(folder / "l'été 100%.gguf", "llama", aligned, weights, split_max_tensors=7)
    *_, last = shards = sorted(folder.iterdir())
    assert len(shards) == 3
    model = llm.load(str(last), backend, precision="exact", fallback=False)
    with model.sequence() as sequence:
        sequence.feed([1])
        sequence.save(folder / "où ça")
    logits = model.restore(folder / "où ça").feed([2])
    assert nmse(logits, tiny.llama_logits(settings, weights, [1, 2])[-1]) < 1e-8


def test_a_later_shard_may_keep_the_default_alignment(tmp_path):
    tensors = {name: np.full(40, at, np.float32) for at, name in enumerate("abcd")}
    write_gguf(tmp_path / "a.gguf", "toy", {"general.alignment": 64}, tensors, split_max_tensors=2)
    write_gguf(tmp_path / "b.gguf", "toy", {}, tensors, split_max_tensors=2)
    (tmp_path / "b-00002-of-00002.gguf").replace(tmp_path / "a-00002-of-00002.gguf")
    stored = reading.read(tmp_path / "a-00001-of-00002.gguf").tensors
    assert [x.data.tobytes() for x in stored.values()] == [x.tobytes() for x in tensors.values()]
