"""The subcommands of `ggpy`: their flags and what they print."""
