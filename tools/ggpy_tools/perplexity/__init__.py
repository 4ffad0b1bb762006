"""`ggpy perplexity`: how well a model predicts a text, and how far it lies from a base."""

from ggpy_tools.perplexity.command import perplexity

__all__ = ["perplexity"]
