"""The support matrix: ops and patterns by backend."""
