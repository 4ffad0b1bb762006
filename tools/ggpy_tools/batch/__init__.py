"""`ggpy batch`: generate or score every row of a file, in one process or on a Ray cluster."""

from ggpy_tools.batch.command import batch

__all__ = ["batch"]
