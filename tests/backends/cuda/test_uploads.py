"""What streaming asks of the driver, in order. The device is a mock, so it runs anywhere."""

import gc
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

import ggpy as gg
from ggpy.quant.decoders import FORMATS
from ggpy.runtime import discovery
from ggpy.runtime.uploads import SLOTS, HostWeight, panel_bytes
from ggpy_cuda.ops.unpack import unpack_code
from ggpy_cuda.runtime import driver, uploads
from ggpy_cuda.runtime.device import Device, Releases
from ggpy_cuda.runtime.recording import Recorder
from tests.backends.cuda.dry_run import TURING
from tests.backends.cuda.test_compiles import nvrtc  # noqa: F401
from tests.weights import random_weight

RING, ROOM = 1 << 30, 1 << 40


class Stream:
    def __init__(self, log):
        self.ptr, self._log = len(log) + 1, log
        log.append(None)

    def wait_event(self, event):
        self._log.append((self.ptr, "wait", event))


class Event:
    def __init__(self, log):
        self._log = log

    def record(self, stream):
        self._log.append((stream.ptr, "record", self))


@pytest.mark.parametrize("dtype", ["q6_k", "f16"])
def test_a_slot_is_filled_after_it_is_emptied_and_read_after_it_is_filled(dtype, monkeypatch):
    log, locked, cupy, cuda = [], set(), MagicMock(), driver.bindings()
    cupy.cuda.Stream, cupy.cuda.Event = (lambda **_: Stream(log)), (lambda **_: Event(log))
    cupy.cuda.runtime.CUDARuntimeError = cupy.cuda.driver.CUDADriverError = OSError
    cupy.cuda.runtime.memcpyAsync = lambda to, source, size, _, on: log.append(
        (on, "fill", to) if RING <= to < ROOM else (on, "read", source)
    )
    monkeypatch.setattr(driver, "set_shared_memory", lambda *_: None)
    monkeypatch.setattr(
        driver.PreparedLaunch, "launch", lambda self, *_: log.append((1, "read", self.words[0]))
    )
    monkeypatch.setattr(cuda, "cuMemHostRegister", lambda at, *_: (locked.add(at),))
    monkeypatch.setattr(cuda, "cuMemHostUnregister", locked.remove)
    monkeypatch.setattr(cuda, "cuStreamSynchronize", lambda _: None)
    monkeypatch.setattr(uploads, "SMALLEST_LOCKED", 0)

    host, device = discovery.backend("cpu"), Device("cuda", cupy, 0)
    const, _ = random_weight(np.random.default_rng(0), dtype, (20 * host.panel_rows, 256))
    weight = HostWeight(const, const.buffer(host), host.panel_rows, may_lock=True)
    slot_bytes = max(panel_bytes(const, host.panel_rows), const.nbytes // 20)
    ring = gg.Buffer(SimpleNamespace(ptr=RING), 0, SLOTS * slot_bytes)
    recorder, releases = Recorder(cupy, device, TURING, 0), Releases(device, threading.RLock())
    uploader = uploads.CudaUploader(cupy, recorder, releases, ring, unpack_code, {})
    uploader.upload(weight, gg.Buffer(SimpleNamespace(ptr=ROOM), 0, const.nbytes))()

    kernels, copies = 1, 2
    emptied, calls = [event for _, _, event in log[2 : 2 + SLOTS]], log[2 + SLOTS :]
    assert len(calls) == 20 * 6
    for chunk in range(20):
        slot, filled = RING + chunk % SLOTS * slot_bytes, calls[6 * (chunk % SLOTS) + 2][2]
        assert calls[6 * chunk : 6 * chunk + 6] == [
            (copies, "wait", emptied[chunk % SLOTS]),
            (copies, "fill", slot),
            (copies, "record", filled),
            (kernels, "wait", filled),
            (kernels, "read", slot),
            (kernels, "record", emptied[chunk % SLOTS]),
        ]
    assert len(recorder.loaded) == (dtype in FORMATS)
    assert locked or dtype not in FORMATS
    del uploader
    gc.collect()
    assert not locked
