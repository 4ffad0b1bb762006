"""From logits to tokens: one request's `Sampler`, and the pickers that serve a whole step.

It knows the runner only by the protocols in `picking.py`.
"""
