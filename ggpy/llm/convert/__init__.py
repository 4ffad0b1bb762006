"""Exporting a model as GGUF. It builds networks, and imports no engine to run them."""
