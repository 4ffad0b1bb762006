"""The ops, a module for each family. Importing this declares them all."""

from ggpy.graph.ops import attention, elementwise, matmul, movement, recurrence, rope, rows

__all__ = ["attention", "elementwise", "matmul", "movement", "recurrence", "rope", "rows"]
