"""The fuzzers' targets on a few fixed scripts, without atheris."""

import random

import pytest

from tests.fuzz.judge import refuses
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_damage_gives_an_error_that_names_the_file_or_a_file_that_works(tmp_path, name):
    target = TARGETS[name](tmp_path)
    refused = {refuses(target, random.Random(seed).randbytes(64), tmp_path) for seed in range(60)}
    assert refused == ({False} if name == "tuning_file" else {False, True})
