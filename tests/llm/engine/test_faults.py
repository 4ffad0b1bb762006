"""After Ctrl-C or a lack of memory, at any point of a call, a sequence is what its length says."""

import contextlib
import gc
import itertools
import signal
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm import arguments
from ggpy.llm.cache.manager import CacheManager
from ggpy.llm.cache.storage import LocalStorage
from ggpy.llm.engine import runner
from ggpy.runtime import discovery
from ggpy.system import forks
from tests.forking import passes_in_a_fork
from tests.llm import tiny
from tests.llm.engine.test_interleaving import in_use
from tests.llm.tiny import TOKENS
from tests.measures import nmse


@pytest.fixture(params=["rwkv7", "llama"])
def written(request, tmp_path):
    return tiny.write(tmp_path, request.param)


@pytest.fixture(autouse=True)
def ctrl_c_is_restored():
    yield
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def load(path, backend):
    model = llm.load(path, backend, precision="exact", fallback=False)
    model._runner.largest_step = 4
    return model


def begun(model):
    """Two sequences of four and two of the tokens."""
    first, second = model.sequence(history=4), model.sequence()
    first.feed(TOKENS[:4])
    second.feed(TOKENS[:2])
    return first, second


def assert_whole(sequences, logits):
    for sequence in sequences:
        length = len(sequence)
        assert nmse(sequence.feed([TOKENS[length]]), logits[length]) < 1e-8


CALLS = {
    "decode": (lambda model, a, b: a.feed(TOKENS[4:5]), {4, 5}),
    "feed": (lambda model, a, b: a.feed(TOKENS[4:12]), {4, 8, 12}),
    "step": (lambda model, a, b: model.step({a: TOKENS[4], b: TOKENS[2]}), {4, 5}),
    "ragged": (lambda model, a, b: model.step({b: TOKENS[2:4], a: TOKENS[4:9]}), {4, 6, 9}),
    "rollback": (lambda model, a, b: a.rollback(2), {4, 2}),
    "fork": (lambda model, a, b: a.fork(), {4}),
}


@contextlib.contextmanager
def pressing(moment):
    """Sends Ctrl-C at one of the calls and returns, which is where Python acts on a signal."""
    events = itertools.count()
    sys.setprofile(lambda *_: next(events) == moment and signal.raise_signal(signal.SIGINT))
    try:
        yield events
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in finalizers
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_stops_between_steps_and_the_length_says_how_much_was_fed(written, need, name):
    (path, true_logits), (call, ends) = written, CALLS[name]
    model, logits, lengths = load(path, need("cpu")), true_logits(TOKENS[:16]), set()
    sequences = begun(model)
    assert_whole(sequences, logits)  # as after an early press, which takes a second snapshot
    for _ in range(3):  # until its pools have grown, and every plan is built
        sequences = begun(model)
        with pressing(-1) as events:
            call(model, *sequences)
    count = next(events)
    for moment in range(0, count, 1 + count // 50):
        sequences = begun(model)
        with contextlib.suppress(KeyboardInterrupt), pressing(moment):
            call(model, *sequences)
        lengths.add(len(sequences[0]))
        assert_whole(sequences, logits)
    assert lengths == ends


def test_a_second_ctrl_c_does_not_wait_and_the_lost_sequence_says_so(written, monkeypatch):
    path, true_logits = written
    lost, other = begun(load(path, "numpy"))

    def press_twice(*_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("it went on")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(discovery.backend("numpy"), "fetch", press_twice)
        lost.feed([1])
    with pytest.raises(gg.Error, match="state is lost"):
        lost.feed([1])
    assert_whole([other], true_logits(TOKENS[:8]))


@pytest.mark.parametrize("name", ["feed", "step", "ragged", "rollback", "fork"])
def test_a_lack_of_memory_at_any_allocation_moves_nothing(written, monkeypatch, name):
    (path, true_logits), (call, ends) = written, CALLS[name]
    device, logits = discovery.backend("numpy"), true_logits(TOKENS[:16])
    monkeypatch.setattr(runner, "FIRST_LENGTH", 1)  # so that the caches must grow
    monkeypatch.setattr(device, "growth_bytes", 0)  # by allocating
    model, allocate, refused = load(path, "numpy"), device.allocate, set()
    sequences = begun(model)
    model._runner._steps.clear()

    def scarce(nbytes):
        """Refuses each allocation once. The call is made again until it gets through."""
        made.append(nbytes)
        is_new = (key := (nbytes, made.count(nbytes))) not in refused
        refused.add(key)
        return allocate(2**62 if is_new else nbytes)

    with monkeypatch.context() as patch:
        patch.setattr(device, "allocate", scarce)
        while True:
            made = []
            try:
                call(model, *sequences)
                break
            except gg.BackendError as error:
                assert "out of memory" in str(error)
            assert list(map(len, sequences)) == [4, 2]
    assert refused or (name, path.stem) == ("rollback", "llama")  # which only drops rows
    assert len(sequences[0]) in ends
    sequences[0].rollback(1)
    assert_whole(sequences, logits)


def test_a_dropped_generator_frees_its_slot_without_waiting_for_the_model(written):
    """The collector may close it in a thread that holds a lock which the model's step needs."""
    model = load(written[0], "numpy")
    stream = model.generate_tokens(TOKENS[:2], temperature=0)
    next(stream)
    assert in_use(model)[0] == 1
    with ThreadPoolExecutor(1) as thread, model._runner.lock:
        thread.submit(stream.close).result(timeout=20)
        assert in_use(model) == (0, 0)


@pytest.mark.parametrize("name", ["numpy", "cpu"])
def test_a_forked_child_can_use_a_model_that_another_thread_was_using(
    tmp_path, need, monkeypatch, name
):
    path, true_logits = tiny.write(tmp_path, "llama")
    model, run = load(path, need(name)), runner.Runner.run
    sequence, inside = model.sequence(), threading.Event()
    forks.pause_for_forks(newer := threading.Lock())

    def slow(*arguments):
        """It goes on once the fork holds a lock that it needs, which the fork must then give up."""
        if not inside.is_set():
            inside.set()
            for _ in range(2000):
                if newer.locked():
                    break
                time.sleep(0.001)
        with newer:
            return run(*arguments)

    monkeypatch.setattr(runner.Runner, "run", slow)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(sequence.feed, TOKENS[:1])
        inside.wait()
        expected = true_logits(TOKENS[:2])[-1]
        assert passes_in_a_fork(lambda: nmse(sequence.feed(TOKENS[1:2]), expected) < 1e-8)


def test_a_sequence_that_is_closed_amid_its_fork_leaves_a_whole_twin(written, monkeypatch):
    model, take = load(written[0], "numpy"), CacheManager.take_slot
    first, second = begun(model)
    monkeypatch.setattr(CacheManager, "take_slot", lambda *x: first.close() or take(*x))
    twin = first.fork()
    twin.rollback(1)
    assert_whole([twin], written[1](TOKENS[:8]))
    twin.close(), second.close()
    assert in_use(model) == (0, 0)


def test_no_memory_for_a_later_snapshot_stops_a_feed_before_its_first_step(tmp_path, monkeypatch):
    def no_room(*_):
        raise gg.BackendError("out of memory")

    path, true_logits = tiny.write(tmp_path, "rwkv7")
    sequence = load(path, "numpy").sequence(history=4)
    with monkeypatch.context() as patch, pytest.raises(gg.BackendError):
        patch.setattr(LocalStorage, "grow", no_room)
        sequence.feed(TOKENS[:8])
    assert len(sequence) == 0
    sequence.feed(TOKENS[:8])
    sequence.feed(TOKENS[8:16])
    assert sequence._runner.cache.states.rows == 3
    assert_whole([sequence], true_logits(TOKENS[:17]))


def test_no_memory_for_all_the_logits_moves_nothing(written, monkeypatch):
    sequence, _ = begun(load(written[0], "numpy"))
    empty = np.empty

    def scarce(shape, dtype=float):
        return empty(2**58 if shape == (7, tiny.VOCABULARY) else shape, dtype)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(np, "empty", scarce)
        sequence.feed(TOKENS[4:11], logits="all")
    assert len(sequence) == 4
    assert_whole([sequence], written[1](TOKENS[:8]))


def test_an_endless_or_absurd_count_of_tokens_is_refused(tmp_path, monkeypatch):
    model = load(tiny.write(tmp_path, "rwkv7")[0], "numpy")
    with pytest.raises(gg.Error, match="tokens: expected at most 16,777,216"):
        model.plan(tokens=10**12)
    monkeypatch.setattr(arguments, "MOST_TOKENS", 100)
    with pytest.raises(gg.Error, match="one call takes at most 100"):
        model.sequence().feed(itertools.repeat(1))


def test_sequences_that_come_and_go_leave_nothing_behind(written, need):
    model = load(written[0], need("cpu"))

    def held_after(rounds):
        for _ in range(rounds):
            for call, _ in CALLS.values():
                call(model, *begun(model))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(3)
    tracemalloc.start()
    try:
        held = [held_after(rounds) for rounds in (5, 20, 20, 20)]
    finally:
        tracemalloc.stop()
    # A leak grows in every interval, and a table of Python's that doubles only in one.
    assert np.diff(held).min() < 4000  # 20 bytes a sequence would show
