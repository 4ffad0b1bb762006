"""The fuzzers' targets on a few fixed scripts, without atheris."""

import random

import pytest

from ggpy import llm
from tests.fuzz.judge import refuses
from tests.fuzz.targets import TARGETS, settings_read_by


@pytest.mark.parametrize("name", TARGETS)
def test_damage_gives_an_error_that_names_the_file_or_a_file_that_works(tmp_path, name):
    target = TARGETS[name](tmp_path)
    refused = {refuses(target, random.Random(seed).randbytes(64), tmp_path) for seed in range(60)}
    assert refused == ({False} if name == "tuning_file" else {False, True})


def test_the_settings_to_damage_include_those_of_shared_code():
    assert {"kda.head_dim", "rope.scaling.type"} <= {*settings_read_by(llm.models, llm.layers)}
    assert {"kv_lora_rank", "beta_fast"} <= {*settings_read_by(llm.models, llm.checkpoint)}
