"""The CUDA C++ kernel templates, and the Python that assembles them. It may import `runtime`."""
