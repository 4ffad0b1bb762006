"""The "ggml" backend: the real libggml, for the conformance suite to judge. May import `ggpy`."""

from ggpy_ggml.backend import GgmlBackend

__all__ = ["GgmlBackend"]
