"""A model's files as a `Checkpoint`: downloads, folders, GGUF, and helpers for translations.

This package imports `ggpy.formats`, and knows no particular architecture.
"""
