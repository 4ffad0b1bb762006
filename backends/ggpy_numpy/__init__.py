"""The "numpy" backend: the reference, and the example to copy."""

from ggpy_numpy.backend import NumpyBackend
from ggpy_numpy.interpreter import evaluate, functions

__all__ = ["NumpyBackend", "evaluate", "functions"]
