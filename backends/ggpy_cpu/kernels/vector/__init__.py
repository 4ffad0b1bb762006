"""The vector layer: Python that writes LLVM IR. A Python loop unrolls; `Code.loop` does not."""
