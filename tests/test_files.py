"""Where files go, and how one takes the place of another."""

import os

import pytest

from ggpy import files
from ggpy.schedule.tuning import tuning_folder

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
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", lambda file: seen.append((os.read(file, 9), path.read_text())))
    files.write_text(path, "new")
    assert seen == [(b"new", "old")]


def test_a_folder_in_the_environment_may_start_at_home(tmp_path, monkeypatch):
    for name, value in {
        "HOME": tmp_path,
        "GGPY_CACHE_DIR": "~/a",
        "GGPY_TUNING_DIR": "~/b",
    }.items():
        monkeypatch.setenv(name, str(value))
    assert (files.cache_folder(), tuning_folder()) == (tmp_path / "a", tmp_path / "b")
