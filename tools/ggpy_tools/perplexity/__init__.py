"""`ggpy perplexity`: how well a model predicts a text, and how far it lies from a base."""
