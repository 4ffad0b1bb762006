"""The ops, a module for each family. `ggpy` imports them all, which declares them."""
