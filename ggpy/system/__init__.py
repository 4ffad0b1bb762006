"""Operating-system services: atomic writes, mapped files, forks and Ctrl-C.

Imports only `ggpy.errors`.
"""
