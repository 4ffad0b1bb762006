"""The "numpy" backend: the reference, and the example to copy."""

from ggpy_numpy.backend import NumpyBackend

__all__ = ["NumpyBackend"]
