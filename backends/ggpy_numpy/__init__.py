"""The "numpy" backend: the float64 reference. May import `ggpy` and `ggpy_patterns`."""

from ggpy_numpy.backend import NumpyBackend
from ggpy_numpy.interpreter import evaluate, functions

__all__ = ["NumpyBackend", "evaluate", "functions"]
