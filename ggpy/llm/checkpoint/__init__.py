"""From a path or a Hugging Face name to a model's settings and tensors."""
