"""The `ggpy` command. `commands` holds flags and output, and the packages below it the logic."""
