"""KV caches and recurrent states. This package imports nothing else of `ggpy.llm`."""
