"""Kernel generation that the backends share: `gpu` may import `ir`, and `ir` may import `cache`."""
