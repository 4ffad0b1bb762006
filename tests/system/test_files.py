"""Where files go, and how one takes the place of another."""

import os
import subprocess
import sys

import pytest

import ggpy as gg
from ggpy.formats.files import map_file
from ggpy.runtime.tuning import tuning_folder
from ggpy.system import files

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX's modes")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_it_has_the_old_mode_and_is_private_until_then(tmp_path, mode):
    path = tmp_path / "saved"
    path.touch()
    path.chmod(mode)
    with files.replacing(path) as temporary:
        temporary.write_text("new")
        assert temporary.stat().st_mode & 0o777 == 0o600
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)


def test_it_is_on_the_disk_before_the_old_one_goes(tmp_path, monkeypatch):
    path, seen = tmp_path / "saved", []
    path.write_text("text, old")
    monkeypatch.setattr(os, "fsync", lambda file: seen.append((os.read(file, 9), path.read_text())))
    files.write_text(path, "text, new")
    assert seen == [(b"text, new", "text, old")]


def test_a_folder_in_the_environment_may_start_at_home(tmp_path, monkeypatch):
    for name, value in {
        "HOME": tmp_path,
        "GGPY_CACHE_DIR": "~/a",
        "GGPY_TUNING_DIR": "~/b",
    }.items():
        monkeypatch.setenv(name, str(value))
    assert (files.cache_folder(), tuning_folder()) == (tmp_path / "a", tmp_path / "b")


def test_a_trace_replaces_a_trace_and_nothing_else(tmp_path):
    plan, path = gg.compile(gg.input("x", (4,)) * 2, "numpy"), tmp_path / "config.json"
    plan.profile(tmp_path / "trace.json", repeats=1).save(tmp_path / "trace.json")
    path.write_text('{"model_type": "llama"}')
    with pytest.raises(gg.FileError, match="exists and is not an earlier output"):
        plan.profile(path, repeats=1)
    assert path.read_text() == '{"model_type": "llama"}'


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_mapped_file_is_not_replaced_under_any_name(tmp_path, link):
    (tmp_path / "model").write_bytes(b"weights")
    link(tmp_path / "model", tmp_path / "other")
    mapped = map_file(tmp_path / "model")
    with pytest.raises(gg.FileError, match="being read"):
        files.write_atomically(tmp_path / "other", b"new")
    del mapped
    files.write_atomically(tmp_path / "other", b"new")


HALF_WAY = """
import pathlib, sys
from ggpy.system import files
with files.replacing(pathlib.Path(sys.argv[1])) as temporary:
    temporary.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


def test_the_next_writer_removes_a_killed_writers_file_and_never_a_live_ones(tmp_path):
    def hidden():
        return [path.read_text() for path in tmp_path.glob(".*.tmp")]

    command = [sys.executable, "-c", HALF_WAY, tmp_path / "model"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with files.replacing(tmp_path / "ours") as temporary:
            temporary.write_text("half")
            files.write_text(tmp_path / "other", "text")
            assert hidden() == ["half", "half"]
        writer.kill()
    assert hidden() == ["half"]
    files.write_text(tmp_path / "other", "text")
    assert sorted(os.listdir(tmp_path)) == ["other", "ours"]


def test_another_machines_temporary_file_goes_only_when_it_has_long_lain_still(tmp_path):
    old, new, users = (tmp_path / f".ggpy-{x}.tmp" for x in ("0" * 16, "1" * 16, "notes"))
    for path in (old, new, users):
        path.touch()
    for path in (old, users):
        os.utime(path, (0, 0))
    files.write_text(tmp_path / "other", "text")
    assert [path.exists() for path in (old, new, users)] == [False, True, True]
