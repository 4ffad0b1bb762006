import numpy as np
import pytest

import ggpy as gg
from tests.backends.test_attention import attend
from tests.graphs import compile_on
from tests.measures import nmse

PAGE = 16


class Step:
    """Sequences that have so many keys, of which the last `counts` are new, in shuffled pages.

    Every row that no token sees is NaN. `expected` comes from the keys as they were before paging.
    """

    def __init__(self, lengths, counts, pool, width, size=32, window=None, q8=False):
        rng, used = np.random.default_rng(len(lengths)), 1
        order, offsets = rng.permutation(pool), np.r_[0, np.cumsum(counts)]
        q = rng.standard_normal((offsets[-1], 4, size), np.float32)
        pages, expected, positions = np.full((len(lengths), width), order[0]), [], []
        quants = rng.integers(-127, 128, (2, pool, PAGE, 2, size), np.int8)
        scales = np.full((2, pool, PAGE, 2, size // 32), np.nan, np.float16)
        for table, length, own in zip(pages, lengths, np.split(q, offsets[1:])):
            count, keys = -(-length // PAGE), np.arange(length)
            table[:count], used = order[used : used + count], used + count
            rows = np.s_[:, table[keys // PAGE], keys % PAGE]
            scales[rows] = rng.integers(4, 9, scales[rows].shape) / 512  # f16 holds each product
            k, v = (quants[rows] * scales[rows].repeat(32, -1)).swapaxes(1, 2)
            positions += [keys[length - len(own) :]]
            behind = positions[-1][:, None] - keys
            seen = (behind >= 0) & (behind < (window or length))
            expected += [attend(own.swapaxes(0, 1), k, v, np.where(seen, 0, -np.inf))]
            scales[rows] = np.where(seen.any(0)[:, None, None], scales[rows], np.nan)
        self.expected, self.window = np.concatenate(expected)[None], window
        self.inputs = {"q": q[None], "positions": np.concatenate(positions)[None]}
        self.inputs |= {"pages": pages, "offsets": offsets}
        self.inputs |= zip("kv", quants.view(np.int32) if q8 else quants * scales.repeat(32, -1))
        self.inputs |= zip(["k_scales", "v_scales"] * q8, scales)

    def graph(self, **shapes):
        types = {"float32": "f32", "float16": "f16"}
        inputs = {
            name: gg.input(name, shapes.get(name, x.shape), types.get(x.dtype.name, "i32"))
            for name, x in self.inputs.items()
        }
        return gg.paged_attn(**inputs, window=self.window)


@pytest.mark.parametrize(("window", "q8"), [(None, False), (70, True)])
def test_each_sequence_of_a_ragged_step_sees_only_its_own_keys(backend, window, q8):
    step = Step([300, 1, 40, 17, 150, 90], [1, 1, 0, 3, 101, 1], 45, 32, window=window, q8=q8)
    plan = compile_on(backend, step.graph())
    assert [span.ops for span in plan.steps] == [["PAGED_ATTN"]]
    assert nmse(plan(**step.inputs), step.expected) < 1e-11


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("pages", [[0, 5], [0, 0]], "pages must be from 0 to 4; got 5"),
        ("positions", [[0, 32, 0]], "positions must be from 0 to 31; got 32"),
        ("offsets", [0, 1, 2], "offsets must"),
        ("offsets", [1, 0, 3], "offsets must"),
    ],
)
def test_an_index_past_its_table_or_pool_is_refused(name, values, message):
    step = Step([20, 3], [1, 2], 5, 2)
    with pytest.raises(gg.ShapeError, match=message):
        gg.compile(step.graph(), "numpy")(**step.inputs | {name: values})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"q": (1, 3, 4, 64)}, "q has heads of 64 values, and k .* of 32"),
        ({"q": (1, 3, 3, 32)}, "the heads of k .* must divide"),
        ({"q": (3, 1, 4, 32), "positions": (3, 1)}, "with offsets, q must have the shape"),
        ({"offsets": (2,)}, r"offsets must have the shape \(3,\)"),
        ({"v_scales": (5, 16, 2, 3)}, "v_scales .* must have one scale for each"),
        ({"pages": (2, 0)}, "leave no key"),
    ],
)
def test_operands_that_do_not_belong_together_are_refused(shapes, message):
    with pytest.raises(gg.ShapeError, match=message):
        Step([20, 3], [1, 2], 5, 2, q8=True).graph(**shapes)


def with_dims(step):
    tokens, sequences = gg.dim("tokens", 512), gg.dim("sequences", 128)
    shapes = {"q": (1, tokens, 4, 32), "positions": (1, tokens), "offsets": (sequences + 1,)}
    pool, shapes["pages"] = gg.dim("pool", 256), (sequences, gg.dim("width", 512))
    pools = {name: (pool, *x.shape[1:]) for name, x in step.inputs.items() if name[0] in "kv"}
    return step.graph(**shapes, **pools)


def steps_of_many_sizes():
    yield Step([1], [1], 2, 1)
    yield Step([700], [70], 50, 64)
    yield Step([2100, 5, 30], [2, 1, 1], 140, 256)
    yield Step([33, 80, 0, 20], [1, 9, 0, 20], 12, 32)


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_one_plan_serves_any_tokens_sequences_table_and_pool(backend, precision):
    steps = list(steps_of_many_sizes())
    plan = compile_on(backend, with_dims(steps[0]), precision=precision)
    for step in steps:
        assert nmse(plan(**step.inputs), step.expected) < (1e-11 if precision == "exact" else 1e-6)
    assert not plan.has_fixed_shapes
