"""Tensors, their types, and one declaration for each op.

May import `quant` and `system`. It knows nothing of backends or plans.
"""
