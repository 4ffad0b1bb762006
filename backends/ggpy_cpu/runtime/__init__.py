"""The compiler, the memory of weights, the thread pool and replay. It may import `kernels`."""
