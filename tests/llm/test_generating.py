"""A model's own sampling settings, and where its replies end."""

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm import reading
from ggpy.llm.checkpoint import generation
from ggpy.llm.engine.reply import Reply
from ggpy.llm.sampling.sampler import Sampler
from ggpy.llm.tokenizer import GgufTokenizer
from ggpy.llm.tokenizer.readers import token_lists
from tests.formats.writers import write_gguf
from tests.llm import tiny, vocabularies
from tests.llm.tokenizer.test_text import greedy
from tests.llm.tokenizer_files import write_json

LIBRARY = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
PROMPT = [1, 2, 3]


def in_folder(folder, **settings):
    tiny.write_llama_folder(folder, *tiny.llama())
    write_json(folder, generation_config=settings)
    return llm.load(folder, "numpy", precision="exact")


def in_gguf(folder, values):
    settings, weights = tiny.llama()
    return llm.load(write_gguf(folder / "model.gguf", "llama", settings | values, weights), "numpy")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"top_k": -1, "top_p": 1, "min_p": None}, {"top_k": 0, "top_p": 1}),
        ({"repetition_penalty": 1.0, "num_beams": 1, "max_length": 20}, {}),
        ({"typical_p": 0.9, "frequency_penalty": 0}, {"typical_p": 0.9}),
        ({"presence_penalty": -0.5}, {"presence_penalty": -0.5, "repeat_last_n": -1}),
        ({"repetition_penalty": 1.1}, {"repetition_penalty": 1.1, "repeat_last_n": -1}),
    ],
)
def test_a_files_settings_are_the_defaults_also_in_gguf(tmp_path, caplog, settings, expected):
    assert in_folder(tmp_path, **settings).sampling_defaults == LIBRARY | expected
    metadata = generation.metadata(reading.read(tmp_path))
    assert in_gguf(tmp_path, metadata).sampling_defaults == LIBRARY | expected
    assert not caplog.text


def test_gguf_has_llama_cpps_keys_and_window(tmp_path):
    values = {"general.sampling.temp": 0.7, "general.sampling.penalty_repeat": 1.5}
    expected = {"temperature": 0.7, "repetition_penalty": 1.5, "repeat_last_n": 64}
    assert in_gguf(tmp_path, values).sampling_defaults == LIBRARY | expected


def test_an_option_wins_over_the_file_unless_it_is_none(tmp_path):
    model, expected = in_folder(tmp_path, top_k=1, temperature=9), greedy(PROMPT, 8)
    assert list(model.generate_tokens(PROMPT, 8, top_k=None, seed=1)) == expected
    assert list(model.generate_tokens(PROMPT, 8, top_k=40, seed=1)) != expected


def test_a_method_that_ggpy_lacks_is_named_and_a_damaged_value_is_refused(tmp_path, caplog):
    assert in_folder(tmp_path, eta_cutoff=0.9, top_k=7).sampling_defaults["top_k"] == 7
    assert "eta_cutoff, which ggpy cannot apply" in caplog.text
    with pytest.raises(gg.FileError, match=r"generation_config\.json: temperature is 'hot'"):
        in_folder(tmp_path, temperature="hot").generate_tokens(PROMPT)


def test_a_files_repetition_penalty_covers_the_prompt_and_the_reply(tmp_path):
    prompt = PROMPT + greedy(PROMPT, 4)
    tokens = list(prompt)
    for _ in range(12):
        logits = tiny.llama_logits(*tiny.llama(), tokens, neox=True)[-1]
        for token in set(tokens):
            logits[token] *= 1 / 3 if logits[token] > 0 else 3
        tokens.append(int(logits.argmax()))
    model = in_folder(tmp_path, do_sample=False, repetition_penalty=3)
    assert list(model.generate_tokens(prompt, 12)) == tokens[len(prompt) :] != greedy(prompt, 12)


def test_the_penalty_forgets_tokens_beyond_its_window():
    sampler = Sampler(temperature=0, repetition_penalty=4, repeat_last_n=2)
    sampler.remember([0])
    assert [sampler.choose(np.float32([-1, -2, -3])) for _ in range(4)] == [1, 2, 0, 1]


def test_minus_one_means_no_limit_and_a_random_seed(tmp_path):
    tiny.write_llama_folder(tmp_path, *tiny.llama())
    model = llm.load(tmp_path, "numpy", context=9)
    assert len(list(model.generate_tokens(PROMPT, -1, temperature=0))) == 7
    assert Sampler(seed=-1).draw() != Sampler(seed=-1).draw()
    with pytest.raises(gg.Error, match="max_tokens"):
        model.generate_tokens(PROMPT, -2)


@pytest.mark.parametrize(
    ("text", "stop", "pieces"),
    [
        ("a\nb\n\nc", ["\n\n"], ["a", "\nb"]),
        ("a\n", ["\n\n"], ["a", "\n"]),
        ("aaab!", ["aab"], ["a"]),
        ("x🦙é", ["🦙é", "z"], ["x"]),
    ],
)
def test_no_part_of_a_stop_text_is_streamed_and_nothing_else_is_lost(tmp_path, text, stop, pieces):
    tokenizer = GgufTokenizer(token_lists.of_bytes(tmp_path))
    assert list(tokenizer.stream(text.encode(), stop=stop)) == pieces


@pytest.mark.parametrize("ending", [[".\n", "\n"], [".", "\n", "\n"], [".\n\n"], [".", "\n\n"]])
def test_rwkvs_reply_ends_at_a_blank_line_however_it_is_spelled(tmp_path, monkeypatch, ending):
    path, _ = tiny.write(tmp_path, "llama")
    world = vocabularies.world_file(tmp_path, ["\n\n", ".\n", ".\n\n"])
    model = llm.load(path, "numpy", tokenizer=world)
    script = [model.tokenizer.encode(text)[0] for text in ["a", *ending, "U", ":"]]
    reply = Reply(model)
    for token in script[:-2]:
        assert not reply.stopped
        reply.add(token)
    assert reply.stopped
    assert reply.text() == "a."
    choices = iter(script)
    monkeypatch.setattr(Sampler, "choose", lambda self, logits: next(choices))
    assert "".join(model.generate([{"role": "user", "content": "hi"}])) == "a."
    assert list(choices) == script[-2:]


def test_a_files_stop_strings_end_a_reply(tmp_path):
    whole = "".join(in_folder(tiny.write_tokenizer(tmp_path)).generate("a", 12, temperature=0))
    model = in_folder(tmp_path, stop_strings=[whole[2:4]])
    assert "".join(model.generate("a", 12, temperature=0)) == whole[: whole.index(whole[2:4])]
