"""Continuous batching: requests, the choice of each step's work, and the loop that runs the steps.

Start reading at `loop.py`.
"""
