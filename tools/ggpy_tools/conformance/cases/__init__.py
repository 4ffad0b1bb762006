"""The cases, as data: a module for each family of ops, and two for patterns."""
