"""Chat templates, which run in a sandbox. Callers' text never becomes a control token.

This package may import `readers`, and not `runtime`.
"""
