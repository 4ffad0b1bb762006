"""The real cache lookup of `huggingface_hub`, with its downloads replaced by a local copy."""

import fnmatch
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest

import ggpy as gg
from ggpy import formats
from tests.formats.writers import write_folder

COMMIT = "0" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    tensors = {name: np.ones(4, np.float32) for name in "ab"}
    remote = write_folder(tmp_path / "remote", {"model_type": "toy"}, tensors, shards=2)
    (remote / "training_state.bin").write_text("large")
    repository = tmp_path / "cache" / "models--owner--toy"
    hub = SimpleNamespace(snapshot=repository / "snapshots" / COMMIT, requests=0, is_online=True)
    hub.look_ups = 0
    look_up = huggingface_hub.snapshot_download

    def snapshot_download(name, allow_patterns, local_files_only=False):
        hub.look_ups += 1
        if not local_files_only:
            hub.requests += 1
            if not hub.is_online:
                raise ConnectionError("no route\nto the hub")
            hub.snapshot.mkdir(parents=True, exist_ok=True)
            (repository / "refs").mkdir(exist_ok=True)
            (repository / "refs" / "main").write_text(COMMIT)
            for file in remote.iterdir():
                if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                    shutil.copy(file, hub.snapshot)
        return look_up(name, cache_dir=repository.parent, local_files_only=True)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setenv("GGPY_CACHE_DIR", str(tmp_path / "ggpy"))
    monkeypatch.chdir(tmp_path)
    return hub


def test_a_cached_model_needs_no_network(hub):
    assert set(formats.read("owner/toy").tensors) == {"a", "b"}
    assert not (hub.snapshot / "training_state.bin").exists()
    hub.is_online, hub.requests = False, 0
    assert set(formats.read("owner/toy").tensors) == {"a", "b"}
    assert hub.requests == 0


def test_the_library_is_asked_again_only_when_the_cached_files_change(hub):
    for _ in range(2):
        formats.read("owner/toy")
    hub.look_ups = 0
    assert set(formats.read("owner/toy").tensors) == {"a", "b"}
    assert hub.look_ups == 0
    (hub.snapshot / "tokenizer_config.json").write_text("{}")
    formats.read("owner/toy")
    assert hub.look_ups > 0


def test_an_interrupted_download_is_finished(hub):
    formats.read("owner/toy")
    (hub.snapshot / "model-00002-of-00002.safetensors").unlink()
    assert set(formats.read("owner/toy").tensors) == {"a", "b"}


def test_an_unknown_architecture_is_refused_before_its_weights_are_downloaded(hub):
    with pytest.raises(gg.FileError, match="architecture is 'toy'; ggpy has llama"):
        formats.read("owner/toy", ["llama"])
    assert [file.name for file in hub.snapshot.iterdir()] == ["config.json"]


def test_a_failed_download_gives_its_reason(hub):
    hub.is_online = False
    with pytest.raises(gg.FileError, match=r"owner/toy: .* failed: no route to the hub"):
        formats.read("owner/toy")


@pytest.mark.parametrize("source", ["models/toy.gguf", "remote/toy", "./toy", "toy"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, source):
    with pytest.raises(gg.FileError, match="No such file"):
        formats.read(source)
    assert hub.requests == 0
