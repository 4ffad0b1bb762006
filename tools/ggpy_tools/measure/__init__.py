"""The timing behind `ggpy bench` and `ggpy tune`. It may import `conformance` and `console`."""
