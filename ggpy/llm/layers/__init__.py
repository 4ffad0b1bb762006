"""What an architecture is built from."""
