"""Running any span, one op after another."""

from collections.abc import Callable

import numpy as np

from ggpy import Span, Tensor
from ggpy.graph import dtypes
from ggpy.graph.op import Kind
from ggpy_numpy.ops import REFERENCES


class Evaluation:
    """The values of tensors so far. A computed f32 value is held in float64."""

    def __init__(self, known: dict[Tensor, np.ndarray]) -> None:
        self.values = known
        self._states: dict[Tensor, np.ndarray] = {}

    def __getitem__(self, tensor: Tensor) -> np.ndarray:
        if tensor in self.values:
            return self.values[tensor]
        return tensor.layout.of(np.ascontiguousarray(self.values[tensor.base]))

    def compute(self, node: Tensor) -> None:
        if node.kind is Kind.NEW_STATE:
            self.values[node] = self._states[node.inputs[1]]
            return
        operands = [self[x] for x in node.inputs]
        if node.op.expression:
            wide = [x if node.dtype == "i32" else x.astype(np.float64) for x in operands]
            result = node.op.expression(np, *wide, **node.params)
        elif "roles" in node.params:
            params = {name: value for name, value in node.params.items() if name != "roles"}
            result = REFERENCES[node.op](node, **dict(zip(node.operands, operands)), **params)
        else:
            result = REFERENCES[node.op](node, *operands, **node.params)
        if node.kind is Kind.RECURRENCE:
            result, self._states[node] = result
        self.values[node] = _typed(np.broadcast_to(result, node.shape), node.dtype)


def _typed(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "f32":
        return values.astype(np.float64, copy=False)
    if dtype == "i32" and values.dtype.kind not in "iu":
        values = np.nan_to_num(values.astype(np.float64)).clip(-(2**31), 2**31 - 1)
    elif values.dtype == np.float64:
        values = values.astype(np.float32)  # as a backend would hold it before narrowing
    return values.astype(dtypes.numpy_type(dtype), copy=False)


def interpret(span: Span) -> Callable[..., tuple[np.ndarray, ...]]:
    def run(*arguments: np.ndarray) -> tuple[np.ndarray, ...]:
        evaluation = Evaluation(dict(zip(span.arguments, arguments)))
        for node in span.nodes:
            evaluation.compute(node)
        return tuple(evaluation[output] for output in span.outputs)

    return run
