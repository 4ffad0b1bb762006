"""Runs sequences: the model runner, rollback and saving.

It may import `cache`, `layers` and `checkpoint`, and knows no architecture.
"""
