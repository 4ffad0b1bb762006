"""From logits to tokens: one request's `Sampler`, and the pickers that serve a whole step.

Start at `picking.py`. `host.py` works with `ranking.py`, and `device.py` with `layout.py`,
`graphs.py` and `results.py`. Each knows the runner only by a protocol.
"""
