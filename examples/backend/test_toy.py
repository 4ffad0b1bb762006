from ggpy_tools.conformance import suite

test_conformance = suite("toy")
