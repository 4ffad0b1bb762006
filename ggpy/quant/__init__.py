"""Quantised weight formats: block layouts, decoders, and conversion of whole arrays.

Imports only `ggpy.errors`.
"""
