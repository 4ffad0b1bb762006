"""What sequences take of the pools, and how the pools grow."""

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm.cache import pools
from ggpy.llm.cache.pools import Pool
from ggpy.llm.cache.storage import LocalStorage
from ggpy.runtime.budget import Budget
from ggpy_numpy import NumpyBackend
from tests.llm import tiny
from tests.llm.engine.test_interleaving import in_use
from tests.llm.tiny import TOKENS
from tests.measures import nmse


@pytest.fixture
def llama(tmp_path):
    path, true_logits = tiny.write(tmp_path, "llama")
    return llm.load(path, "numpy", precision="exact", fuse=False), true_logits


def test_a_fork_copies_at_most_one_page_and_a_rollback_one_that_is_shared(llama):
    model, true_logits = llama
    parent = model.sequence(history=40)
    parent.feed(TOKENS[:32])
    whole = parent.fork()
    assert in_use(model) == (2, 2)
    parent.feed(TOKENS[32:35])
    twin = parent.fork()
    assert in_use(model) == (3, 4)
    twin.rollback(15)  # it gives up the third page, and copies the second
    assert in_use(model) == (3, 4)
    assert nmse(twin.feed([7]), true_logits([*TOKENS[:20], 7])[-1]) < 1e-8
    parent.close()
    assert in_use(model) == (2, 3)
    assert nmse(whole.feed([8]), true_logits([*TOKENS[:32], 8])[-1]) < 1e-8


def test_freed_pages_are_taken_again_lowest_first(llama):
    model, _ = llama
    a, b, c, d = (model.sequence() for _ in range(4))
    model.step({a: TOKENS[:20], b: TOKENS[:3], c: TOKENS[:17]})
    c.close(), a.close()
    d.feed(TOKENS)
    assert model._runner.cache.pages.references == [1, 1, 1, 1, 0]


def test_the_table_is_as_wide_as_the_longest_sequence_needs_in_powers_of_two(tmp_path):
    cache = llm.load(tiny.write(tmp_path, "llama")[0], "numpy", context=1500)._runner.cache
    assert list(map(cache.table_width, [1, 512, 513, 1024, 1025])) == [32, 32, 64, 64, 94]


@pytest.mark.parametrize(("unit", "most_spare"), [(2 << 20, 0.1), (0, 0.13)])
def test_pools_grow_seldom_and_stay_near_their_tokens_bytes(unit, most_spare):
    """With a cache of Llama-8B. One sequence of 8,192 tokens and 63 of 32 take 638 pages."""
    device, pool = NumpyBackend("card"), Pool("keys", (1024,), per_token=True, dtype="f16")
    device.growth_bytes, budget = unit, Budget(device)
    storage, sizes = (
        LocalStorage("pages", {pool: device}, 32, lambda _: {}, {"budgets": budget}),
        {},
    )
    for needed in range(33, 4000):
        storage.grow(needed)
        sizes.setdefault(storage.states[pool][0].held_bytes, needed)
    assert len(sizes) < 50 and not any(size % (unit or 1) for size in sizes)
    for size, needed in sizes.items():
        assert needed < 640 or 1 <= size / (needed * 16 * 1024 * 2) <= 1 + most_spare


def test_a_pool_that_is_at_its_bound_refuses_more_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(pools, "_MOST_VALUES", 3 * 16 * 32 + 1)
    path, true_logits = tiny.write(tmp_path, "llama")
    model = llm.load(path, "numpy", precision="exact")
    first, second = model.sequence(), model.sequence()
    first.feed(TOKENS[:20])
    with pytest.raises(gg.BackendError, match="at most 3 pages, and 4 are needed"):
        model.step({first: 1, second: TOKENS[:17]})
    assert (len(first), len(second), in_use(model)) == (20, 0, (2, 2))
    assert nmse(first.feed(TOKENS[20:]), true_logits(TOKENS)[-1]) < 1e-8


def test_a_sequence_past_the_widest_table_gets_wider_plans(tmp_path, monkeypatch):
    monkeypatch.setattr(llm.engine.runner, "WIDEST_TABLE", 32)
    path, true_logits = tiny.write(tmp_path, "llama")
    tokens = np.random.default_rng(0).integers(0, 256, 516).tolist()
    sequence = llm.load(path, "numpy", precision="exact", fuse=False).sequence()
    sequence.feed(tokens[:511])
    rows = [sequence.feed(tokens[a:b]) for a, b in [(511, 512), (512, 513), (513, 516)]]
    assert nmse(np.array(rows), true_logits(tokens)[[511, 512, 515]]) < 1e-8
