"""Spans, patterns, the matcher, and the registry in which a backend declares its kernels.

May import `graph` and what is below it.
"""
