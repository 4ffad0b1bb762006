"""The tokenizers that encode and decode text. They import `readers` and `chat`."""
