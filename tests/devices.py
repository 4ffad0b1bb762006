"""The backends that the tests cover; the reference is first."""

BACKENDS = ["numpy", "cpu", "cuda", "vulkan"]

SLOW = [
    r"test_each_sequence_is_as_if_alone\w*\[vulkan-(?!qwen35\]|llama|4)",
    r"test_logits_agree_at_every_position\[vulkan-(rwkv6-unfused|\w+-unfused-fast)",
    r"test_logits_are_llama_cpps_at_every_position\[vulkan-(qwen35-|qwen3next|kimi-linear-False)",
]
"""Whole models that take minutes on a software Vulkan device, and whose shaders other tests run."""
