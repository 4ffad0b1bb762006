"""The conformance suite: cases that judge any backend against the float64 reference.

`test_conformance = suite("mine")` in a test file is all that a backend's author needs.
"""

from ggpy_tools.conformance.as_tests import suite
from ggpy_tools.conformance.catalogue import cases_of, subjects
from ggpy_tools.conformance.result import Result
from ggpy_tools.conformance.tester import Tester

__all__ = ["Result", "Tester", "cases_of", "subjects", "suite"]
