"""How launches are prepared and enqueued, with the driver mocked."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import ggpy as gg
from ggpy.codegen.gpu.ranges import by_range
from ggpy.graph.dims import Sizes
from ggpy.runtime.backend import Buffer
from ggpy_cuda.runtime import driver
from ggpy_cuda.runtime.launch import Code, Launch, Scratch
from ggpy_cuda.runtime.replay import Recording
from tests.backends.cuda.dry_run import HOPPER


def test_all_launches_of_a_call_get_the_same_scratch_after_it_has_grown(monkeypatch):
    def launch(nbytes):
        return Launch(Code("kernel", ""), (1, 1), (Scratch(nbytes),))

    def prepared(function, threads, stream, arguments, *_, **__):
        return SimpleNamespace(launch=lambda *grid: addresses.append(arguments[0][0]))

    def at_its_size(nbytes):
        return Buffer(SimpleNamespace(ptr=nbytes), 0, nbytes)

    monkeypatch.setattr(driver, "PreparedLaunch", prepared)
    recorder, addresses = MagicMock(load=lambda codes: {x: MagicMock() for x in codes}), []
    ranged = by_range(gg.dim("rows", 64), [8], lambda most: [launch(4096 if most == 8 else 256)])
    recording = Recording(recorder, HOPPER, [launch(16), *ranged], MagicMock(), at_its_size)
    for rows in (64, 8):
        recording.at(Sizes({"rows": rows}))()
    assert addresses == [256, 256, 4096, 4096]
