"""Cases across sizes: the sizes that an axis takes, and how they are dealt out among cases."""
