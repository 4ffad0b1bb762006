"""One file for each architecture. A module's `ARCHITECTURES` list registers it.

Models import the public graph API, `layers`, `checkpoint` and `ggpy.formats`, and no engine.
"""
