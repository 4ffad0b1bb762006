"""Checkpoints that torch wrote give the logits of PyPI's `rwkv`."""

import importlib

import numpy as np
import pytest

from ggpy import llm
from tests.llm import tiny_rwkv
from tests.llm.tiny import TOKENS
from tests.measures import nmse

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:`torch.jit")]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("version", tiny_rwkv.VERSIONS)
def test_logits_agree_at_every_position(tmp_path, monkeypatch, version, dtype):
    monkeypatch.setenv("RWKV_JIT_ON", "0")
    torch = pytest.importorskip("torch")
    pytest.importorskip("rwkv")
    monkeypatch.setenv("RWKV_V7_ON", str(int(version == "7")))  # read as the module loads
    peer = importlib.reload(importlib.import_module("rwkv.model"))
    weights = sorted(tiny_rwkv.checkpoint(version).items())  # the peer wants `ln_x` early
    stored = {name: torch.from_numpy(x).to(getattr(torch, dtype)) for name, x in weights}
    torch.save(stored, tmp_path / "stored.pth")
    # The peer would normalise the embeddings in their stored type, so it gets them widened.
    torch.save({name: x.float() for name, x in stored.items()}, tmp_path / "wide.pth")

    model, state, expected = peer.RWKV(str(tmp_path / "wide"), "cpu fp32"), None, []
    for token in TOKENS:
        logits, state = model.forward([token], state)
        expected.append(logits.numpy())
    ours = llm.load(tmp_path / "stored.pth", "cpu", precision="exact", fallback=False)
    assert nmse(ours.logits(TOKENS), np.array(expected)) < 1e-8
