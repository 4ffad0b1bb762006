"""Pickling and deep-copying graphs of any depth.

Pickle recurses into whatever an object holds. So a tensor is saved as a flat list of records, in
which each record's inputs have been saved already. Tensors that are saved together use the same
records, so they still share their nodes when they are loaded.
"""

import copyreg
import operator
import weakref
from typing import Any

from ggpy.graph.const import Const
from ggpy.graph.state import State
from ggpy.graph.tensor import Tensor
from ggpy.graph.walk import topological


class _Record:
    """Loads as the node that it stands for."""

    def __init__(self, node: Tensor, inputs: list["_Record | Tensor"]) -> None:
        self._node = node
        self._inputs = inputs

    def __reduce__(self) -> tuple[Any, ...]:
        x = self._node
        return _node, (x.op, x.shape, x.dtype, self._inputs, x.params, x.name)


# By the id of a node, which its record keeps alive. A pickler's memo keeps the records alive.
_records: weakref.WeakValueDictionary[int, _Record] = weakref.WeakValueDictionary()


def _node(
    op: Any, shape: Any, dtype: str, inputs: list[Tensor], params: dict[str, Any], name: str | None
) -> Tensor:
    node = Tensor(op, shape, dtype, *inputs, **params)
    node.name = name
    return node


def _reduced(tensor: Tensor) -> tuple[Any, ...]:
    saved: dict[Tensor, _Record | Tensor] = {}
    for x in topological([tensor]):
        if isinstance(x, Const | State):
            saved[x] = x
        else:
            saved[x] = _records.setdefault(id(x), _Record(x, [saved[y] for y in x.inputs]))
    return operator.getitem, (list(saved.values()), -1)


copyreg.pickle(Tensor, _reduced)  # consts and states have a `__reduce__` of their own
