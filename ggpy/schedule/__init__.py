"""The passes from a graph to a plan: simplify, place, order, choose spans, plan memory.

`compile.py` runs them in turn. May import `runtime` and what is below it.
"""
