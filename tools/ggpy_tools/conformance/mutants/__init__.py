"""Mutation testing of the suite: wrong kernels for every op, and the share that the cases catch.

Mutants come from the ops' declarations and references. Only `hunt` may import the cases.
"""
