"""Writing a model as GGUF."""
