"""Limits on reasoning: a budget of tokens, and the efforts."""

import json

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from tests.llm import tiny
from tests.llm.chat import families
from tests.llm.chat.families import FAMILIES, TOOLS

QUESTION = [{"role": "user", "content": "Hi"}]
END = 263
DELIMITERS = {
    "qwen3": ("<think>", "</think>"),
    "qwen3.5": ("", "</think>"),
    "gemma": ("<|channel>thought", "<channel|>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return {name: families.load(folder / name, FAMILIES[name]) for name in DELIMITERS}


def with_template(folder, template):
    folder = tiny.write_llama_folder(folder, *tiny.llama())
    return llm.load(tiny.write_tokenizer(folder, template + tiny.TEMPLATE), "numpy")


def write(model, wishes, **options):
    """A writer takes its next wish where the grammar allows that, and else the first token."""
    ((request, reader),) = model.replies(QUESTION, 1, None, **options)
    sampler, wishes, ids = request.sampler, list(wishes), []
    while wishes and not sampler.is_done:
        ids.append(sampler.choose(np.where(np.arange(tiny.VOCABULARY) == wishes[0], 1e3, 0)))
        del wishes[: ids[-1] == wishes[0]]
    reader.read(ids, is_last=True)
    return reader.message()


def thought(model, name, count, **options):
    wishes = families.tokens(FAMILIES[name], DELIMITERS[name][0] + "x" * count)
    return write(model, wishes, temperature=0, **options)


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("name", DELIMITERS)
def test_a_spent_budget_closes_the_reasoning_and_the_answer_begins(models, name, tools):
    message = thought(models[name], name, 9, reasoning_budget=5, tools=tools, tool_choice="none")
    assert (message["reasoning_content"], message["content"]) == ("xxxxx", "xxxx")


@pytest.mark.parametrize("name", DELIMITERS)
def test_reasoning_that_ends_by_itself_is_left_alone_wherever_the_budget_ends(models, name):
    family = FAMILIES[name]
    expected = (family.reasoning, family.content, len(family.calls))
    inside = family.reply.removeprefix(DELIMITERS[name][0]).partition(DELIMITERS[name][1])[0]
    for budget in range(len(inside), len(inside) + 12, 2):
        wishes = [*families.tokens(family, family.reply), END]
        found = write(models[name], wishes, temperature=0, reasoning_budget=budget, tools=TOOLS)
        assert (found["reasoning_content"], found["content"], len(found["tool_calls"])) == expected


def test_a_character_is_finished_first_and_an_answer_has_no_budget(models):
    model, options = models["qwen3"], {"temperature": 0, "reasoning_budget": 2}
    message = write(model, "<think>x🦙yz".encode(), **options)
    assert (message["reasoning_content"], message["content"]) == ("x🦙", "yz")
    assert write(model, b"no<think>xyz", **options)["content"] == "no<think>xyz"


def test_a_delimiter_that_is_one_ordinary_token_is_written_as_that(tmp_path):
    """As in Qwen's vocabularies."""
    folder = families.write(tmp_path / "m", FAMILIES["qwen3.5"]._replace(special=["</think>"]))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["added_tokens"][-1]["special"] = False
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    options = {"temperature": 0, "logit_bias": {ord("x"): 100}, "reasoning_budget": 2}
    message = llm.load(folder, "numpy").chat(QUESTION, 5, **options)
    assert (message["reasoning_content"], message["content"]) == ("xx", "xx")


def test_drafts_do_not_run_past_the_budget(models):
    ((request, _),) = models["qwen3.5"].replies(QUESTION, 1, None, reasoning_budget=2)
    for _ in range(2):  # looking ahead spends nothing
        *free, first, second = request.sampler.grammar.masks(b"xy<z")
        assert [int.from_bytes(x, "little").bit_count() > 100 for x in free] == [True, True]
        assert [int.from_bytes(x, "little") for x in (first, second)] == [1 << x for x in b"</"]


def test_an_effort_is_a_budget_unless_the_template_reads_it(models, tmp_path):
    for options, count in (
        ({"reasoning_effort": "minimal"}, 512),
        ({"reasoning_effort": "minimal", "reasoning_budget": 3}, 3),
        ({"reasoning_effort": "high"}, 520),
    ):
        message = thought(models["qwen3"], "qwen3", 520, **options)
        assert message["reasoning_content"] == "x" * count
    reading = with_template(tmp_path / "m", "{# <|channel|>analysis #}{{ reasoning_effort }}!")
    for effort, told in (("medium", "medium!"), ("max", "high!")):
        _, encoded = reading.encode_turn(QUESTION, {"reasoning_effort": effort})
        assert reading.tokenizer.decode(encoded.ids).startswith(told)


def test_reasoning_is_turned_off_though_the_template_has_no_switch(tmp_path):
    model = with_template(tmp_path / "m", "{# <think> #}")
    message = write(model, b"<think>xy", temperature=0, reasoning_effort="none")
    assert message == {"role": "assistant", "content": "xy"}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"reasoning_effort": "great"}, "expected one of"),
        ({"reasoning_budget": -2}, "reasoning_budget: expected"),
        ({"reasoning_effort": "low", "enable_thinking": False}, "the opposite"),
        ({"reasoning_budget": 9, "prefill": "x"}, "begun"),
        ({"reasoning_budget": 9, "regex": "x"}, "limit on the reasoning"),
    ],
)
def test_a_limit_that_cannot_be_honoured_is_refused(models, options, reason):
    with pytest.raises(gg.Error, match=reason):
        models["qwen3"].chat(QUESTION, **options)
