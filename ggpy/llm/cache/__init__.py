"""What sequences remember: KV caches and recurrent states."""
