"""`ggpy batch`: generate or score every row of a file, in one process or on a Ray cluster."""
