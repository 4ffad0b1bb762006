"""Tensors, their types, and one declaration per op."""
