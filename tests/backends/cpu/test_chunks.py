"""The chunked recurrence in each instruction set's vectors and tiles."""

import pytest

from tests.recurrences import Recurrence, forms_of


@pytest.mark.parametrize("rule", ["kda", "wkv7", "wkv6"])
def test_chunks_are_right_where_no_vector_or_tile_divides_a_head(cpu, rule):
    case = Recurrence(rule, (2, 110, 2, 43), "mixed", lengths=[110, 13])
    plan = case.compile(cpu, form="chunked")
    assert forms_of(plan) == ["chunked"]
    assert case.error(plan) < 1e-11
