from snake import snake

from ggpy_tools.conformance import suite

test_conformance = suite("cpu", patterns=[snake])
