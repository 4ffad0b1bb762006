"""Readers that turn tokenizer files into a `Vocabulary` or a checked tokenizer.json.

They encode no text, and import neither `runtime` nor `chat`.
"""
