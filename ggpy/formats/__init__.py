"""Containers of tensors: GGUF, safetensors, PyTorch archives and rwkv.cpp files."""
