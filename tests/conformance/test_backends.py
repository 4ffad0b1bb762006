"""Every case on every backend, a test for each op and pattern."""

import pytest

from ggpy_tools.conformance import suite
from tests.devices import BACKENDS

SAMPLES = {"numpy": 8}
"""The reference is compared with itself, so a seeded sample of each op's cases will do."""

for name in BACKENDS:
    globals()[f"test_{name}_agrees_with_the_reference"] = suite(name, sample=SAMPLES.get(name))


@pytest.fixture(autouse=True)
def device(request, need):
    need(request.node.originalname.split("_")[1])
