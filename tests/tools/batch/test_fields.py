"""A row's own settings, and the fields that must not be passed over."""

import json

import pytest

from ggpy import llm
from ggpy_tools import cli
from ggpy_tools.batch.fields import Fields
from tests.llm import tiny
from tests.tools.batch import expected
from tests.tools.batch.expected import SPACE, START

TOOL = {"type": "function", "function": {"name": "b"}}
TEMPLATE = (
    "{% for x in tools or [] %}{{ x.function.name }}{% endfor %}{{ mood }}"
    "{{ 'x' if enable_thinking is false }}{% for x in messages %}{{ x.content }}{% endfor %}"
    "{{ '>' if add_generation_prompt }}"
)


def read(row, score=False, kept=(), ignored=(), field=None):
    return Fields(field, score, kept, ignored).request(1, {"prompt": "a"} | row)


def test_a_row_has_its_own_length_and_sampling(batch):
    greedy = [{"temperature": 0}, {"top_k": 1}, {"Top-P": "0"}, {"minP": 1.0}]
    rows = [{"prompt": [5], "max_tokens": 4.0} | x for x in greedy] + [{"prompt": [5]}]
    *own, plain = batch("-n 6 --temp 9 --min-p 0 --seed 1", rows).results
    assert [result["output_ids"] for result in own] == [expected.greedy([5], 4)] * 4
    assert plain["tokens"] == 6 and plain["output_ids"] != expected.greedy([5], 6)


def test_a_rows_seed_gives_the_reply_of_generate_on_any_line(batch):
    reply = list(llm.load("model", "numpy", precision="exact").generate_tokens([5], 6, seed=7))
    results = batch("-n 6 --seed 1", [{"prompt": [5], "seed": 7}] * 2).results
    assert [result["output_ids"] for result in results] == [reply, reply]


def test_a_row_ends_before_its_stop_text(batch):
    (whole,) = batch("-n 12 --seed 1", [{"prompt": "a b"}]).results
    text = whole["output"]
    (result,) = batch("-n 12 --seed 1", [{"prompt": "a b", "stop": [text[-2:]]}]).results
    assert (result["output"], result["finish"]) == (text[: text.index(text[-2:])], "stop")


def test_flags_that_are_not_given_take_the_models_defaults(batch, folder, capsys):
    (folder / "model/generation_config.json").write_text('{"top_k": 1, "temperature": 9}')
    rows, greedy = [{"prompt": [5]}], expected.greedy([5], 8)
    assert batch("-n 8", rows).results[0]["output_ids"] == greedy
    assert batch("-n 8 --top-k 0 --seed 1").results[0]["output_ids"] != greedy
    with pytest.raises(SystemExit):
        cli.main(["run", "-m", "model", "-b", "numpy", "-p", "a", "--raw", "-n", "8"])
    reply = "".join(llm.load("model", "numpy").generate("a", 8, temperature=0))
    assert capsys.readouterr().out == f"{reply}\n"


@pytest.mark.parametrize(
    ("flags", "fields", "text"),
    [
        ("", {}, "z"),
        ("", {"tools": [TOOL]}, "bz"),
        ("", {"tools": json.dumps([TOOL]), "enable_thinking": False}, "bxz"),
        ("", {"system_prompt": "y"}, "yz"),
        ('--chat-template-kwargs {"mood":"m"}', {}, "mz"),
        ('--chat-template-kwargs {"mood":"m"}', {"chat_template_kwargs": {"mood": "n"}}, "nz"),
    ],
)
def test_the_template_gets_a_rows_variables(batch, folder, flags, fields, text):
    tiny.write_tokenizer(folder / "model", TEMPLATE)
    ids = llm.load("model", "numpy").tokenizer.encode(f"{text}>q", add_special=False)
    (result,) = batch(f"--score {flags}", [{"prompt": "z", "completion": "q"} | fields]).results
    assert result["logprob"] == pytest.approx(expected.logprob(ids, len(ids) - 1), rel=1e-5)


def test_run_gives_the_template_its_variables(folder, capsys):
    tiny.write_tokenizer(folder / "model", TEMPLATE)
    words = ["run", "-m", "model", "-b", "numpy", "-p", "z", "-n", "1"]
    words += ["--chat-template-kwargs", '{"mood": "mmm"}']
    with pytest.raises(SystemExit):
        cli.main(words)
    assert f"prompt: {len(' mmmz>')} tokens" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="--chat-template-kwargs needs a chat template"):
        cli.main([*words, "--raw"])


def test_a_scored_conversation_ends_with_its_last_message(batch, folder):
    tiny.write_tokenizer(folder / "model", TEMPLATE)
    messages = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "yz"}]
    (result,) = batch("--score", [{"messages": messages}]).results
    assert result["tokens"] == 3
    assert result["logprob"] == pytest.approx(expected.logprob([SPACE, *b"xyz"], 1), rel=1e-5)


def test_a_completion_is_known_however_it_is_capitalised(batch):
    (result,) = batch("--score --raw", [{"Prompt": "x", "Completion ": "yz"}]).results
    assert result["logprob"] == pytest.approx(expected.logprob([START, SPACE, *b"xyz"], 3), 1e-5)


@pytest.mark.parametrize(
    ("score", "row"),
    [
        (False, {"best_of": 3}),
        (False, {"n": 0}),
        (False, {"logprobs": 21}),
        (False, {"logit_bias": {"Hello": -100}}),
        (False, {"response_format": {"type": "json_schema"}}),
        (False, {"json_schema": "an object"}),
        (False, {"sampling_params": {"temperature": 0}}),
        (False, {"think": False}),
        (False, {"temprature": 0}),
        (False, {"max_token": 5}),
        (False, {"temp": 0}),
        (False, {"max_tokens": 0}),
        (False, {"max_tokens": 2.5}),
        (False, {"max_tokens": "1.000"}),
        (False, {"temperature": "warm"}),
        (False, {"max_new_tokens": 1, "max_tokens": 2}),
        (False, {"tools": ["saw"]}),
        (False, {"messages": [{"role": "user", "content": "b"}]}),
        (False, {"Text": "b"}),
        (False, {"completion": "b"}),
        (True, {"completions": "b"}),
        (True, {"continuation": "b"}),
        (True, {"temperature": 0.5}),
        (True, {"presence_penalty": 0.5}),
        (True, {"json_schema": {}}),
        (True, {"top_logprobs": 2}),
        (True, {"choices": {"A": "b"}}),
    ],
)
def test_a_field_that_would_change_the_result_is_refused_by_name(score, row):
    assert all(repr(name) in read(row, score).problem for name in row)
    assert read(row, score, ignored=row) == (1, "a", None, {}, None)


@pytest.mark.parametrize("score", [False, True])
def test_data_and_settings_that_ask_for_nothing_are_harmless(score):
    row = dict.fromkeys(["label", "speed", "context", "prompt_id", "completion_id", "model"], 7)
    row |= {"competition": "x", "options": {"A": "x"}, "answer": "x", "thinking": "x", "raw": "x"}
    row |= {"best_of": 1, "stop": [], "logit_bias": None, "regex": "", "tool_choice": "auto"}
    row |= {"max_tokens": float("nan"), "top_p": "NaN", "text": None, "documents": ["a.pdf"]}
    assert read(row, score) == (1, "a", None, {}, None)


def test_a_flag_can_say_what_a_second_prompt_or_a_completion_is_for():
    assert not read({"text": "b", "completion": "c"}, kept=["text", "completion"]).problem
    assert read({"text": "b"}, field="text") == (1, "b", None, {}, None)
    assert read({"min_tokens": 5}, kept=["min_tokens"]).problem
    assert read({"n": 3, "regex": "a", "choices": ["a"]}, kept=["n", "regex"]).settings == {}
    assert read({"choices": ["b", "c"], "completion": "c"}, score=True) == (1, "a", "c", {}, None)


@pytest.mark.parametrize("flag", ["--temp 0.5", "-n 5", "--seed 1", "--regex a", "--logprobs 1"])
def test_scoring_refuses_the_flags_of_sampling(batch, flag):
    status, _, notices = batch(f"--score {flag}", [{"prompt": "a"}])
    assert status == 2 and flag.split()[0] in notices


@pytest.mark.parametrize(
    ("flags", "row", "name"),
    [
        ("--score --system-prompt b", {"text": "a"}, "system_prompt"),
        ("--raw", {"prompt": "a", "enable_thinking": False}, "enable_thinking"),
        ("", {"prompt": [5], "tools": [TOOL]}, "tools"),
        ("", {"prompt": [5], "stop": "a"}, "stop"),
        ("", {"prompt": "a", "top_p": 7}, "top_p"),
        ("", {"prompt": "a", "chat_template_kwargs": {"messages": []}}, "messages"),
    ],
)
def test_a_setting_that_a_row_cannot_use_makes_it_bad(batch, flags, row, name):
    status, (result,), _ = batch(flags, [row])
    assert status == 3 and name in result["error"]


def test_a_row_that_fails_in_a_step_spoils_no_other(batch):
    rows = expected.numbered(4)
    banned = {"logit_bias": [[token, False] for token in range(256)], "regex": "x", "n": 2}
    status, (*good, bad), _ = batch("-n 2 --temp 0", [*rows[:3], rows[3] | banned])
    assert (status, good) == (3, expected.generated(rows[:3], 2))
    assert "no token to choose" in bad["error"]
