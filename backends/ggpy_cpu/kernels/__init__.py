"""Kernel source: Python functions that emit LLVM IR. It imports neither `ops` nor `runtime`."""
