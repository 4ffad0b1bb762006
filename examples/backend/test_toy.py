from ggpy_tools.conformance import suite

# A seeded share of the cases across sizes keeps this quick. `ggpy test-ops -b toy` runs them all.
test_conformance = suite("toy", sized=0.03)
