"""The ops, by family: each one's shape rule, cost and decomposition. May import `graph`."""
