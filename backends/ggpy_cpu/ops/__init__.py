"""Turns each span into calls of kernels. It may import `runtime` and `kernels`."""
