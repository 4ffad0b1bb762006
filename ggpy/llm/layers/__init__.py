"""What architectures are built from: `Architecture`, `Loader`, `Batch` and shared layers.

This package imports the public graph API, `checkpoint` and `cache`, and no engine.
"""
