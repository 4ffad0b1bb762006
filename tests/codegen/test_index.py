import numpy as np
from hypothesis import given, settings, strategies as st

from ggpy.codegen.ir.index import Atom, Index

ROWS, WIDTH = 12, 8
GRID = dict(zip(("row", "col"), np.indices((ROWS, WIDTH))))
ROW, COL = Index.of(Atom("row", ROWS - 1, False)), Index.of(Atom("col", WIDTH - 1, True))


def evaluated(index):
    total = np.full((ROWS, WIDTH), index.constant)
    for atom, factor in index.terms.items():
        if atom.kind in GRID:
            total += GRID[atom.kind] * factor
        else:
            inner = evaluated(atom.argument)
            assert inner.min() >= 0  # so that it does not matter which way a division rounds
            total += divmod(inner, atom.divisor)[atom.kind == "mod"] * factor
    return total


@settings(max_examples=500)
@given(
    st.lists(st.tuples(st.integers(1, 24), st.integers(-16, 16), st.integers(-16, 16)), max_size=4)
)
def test_simplifying_changes_no_value(splits):
    index, values = ROW * WIDTH + COL, GRID["row"] * WIDTH + GRID["col"]
    for divisor, outer, inner in splits:
        quotient, remainder = divmod(index, divisor)
        values = values // divisor * outer + values % divisor * inner
        index, values = (
            quotient * outer + remainder * inner + -int(values.min()),
            values - values.min(),
        )
        assert np.array_equal(evaluated(index), values)
        assert index.low <= values.min() <= values.max() <= index.high


def test_splitting_rows_into_heads_leaves_the_column_alone():
    uniform, wide = ((ROW * WIDTH + COL) % (3 * WIDTH)).split()
    assert (uniform, wide) == (ROW % 3 * WIDTH, COL)
