"""Containers of tensors: GGUF, safetensors, PyTorch archives and rwkv.cpp files.

This package knows no model, and imports neither `ggpy.llm` nor the graph.
"""
