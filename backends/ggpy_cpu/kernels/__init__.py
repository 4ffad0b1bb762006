"""The skeletons. Each module has a generator of code, and the launch that calls it."""
