"""What commands share: input files, the terminal, progress and signals."""
