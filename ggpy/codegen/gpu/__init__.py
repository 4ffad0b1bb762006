"""What the CUDA and Vulkan kernel generators share."""
