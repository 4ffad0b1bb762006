"""The backends that the tests cover; the reference is first."""

BACKENDS = ["numpy", "cpu", "cuda", "vulkan"]
