"""Operating-system services: atomic writes, file caches, mapped files, forks and Ctrl-C.

Imports only `ggpy.errors` and `ggpy.rounding`.
"""
