"""libggml, in a process of its own: a failed assert aborts whichever process holds it."""
