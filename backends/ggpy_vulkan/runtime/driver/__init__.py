"""All that calls Vulkan. Importing any of it needs the binding and the loader."""
