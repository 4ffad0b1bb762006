"""Patterns, how they are matched, and the registry in which a backend declares them."""
