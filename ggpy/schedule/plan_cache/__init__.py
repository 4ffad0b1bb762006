"""Keeps on disk what passes 1 to 4 decide, so that a later process need not run them.

`store` reads and writes the files, `key` names them, `fingerprint` describes the code that took
part, and `records` turns graphs into JSON and back.
"""
