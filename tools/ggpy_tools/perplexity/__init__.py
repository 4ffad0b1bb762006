"""`ggpy perplexity`: how well a model predicts a text, and how far two ways of running it differ."""

from ggpy_tools.perplexity.command import perplexity

__all__ = ["perplexity"]
