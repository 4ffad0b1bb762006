"""What the CUDA and Vulkan kernel generators share. It may import `ir`, and no backend."""
