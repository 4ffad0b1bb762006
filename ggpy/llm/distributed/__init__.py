"""Pipeline parallelism: each stage of a model is a Ray worker with its own weights and states.

It builds on `engine`, which does not import it.
"""
