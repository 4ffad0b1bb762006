"""The GLSL kernel templates, and the Python that assembles them. It may import `runtime`."""
