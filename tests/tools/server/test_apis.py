"""Every endpoint, through the real clients, which check each reply against their own types."""

import json

import anthropic
import numpy as np
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from ggpy import llm
from ggpy.llm.chat.budget import EFFORTS
from ggpy.llm.sampling.sampler import Sampler
from tests.llm import tiny
from tests.llm.chat import families
from tests.llm.chat.families import FAMILIES, TOOLS, WEATHER
from tests.tools.server.serving import HI, serving

GREEDY = {"model": "any", "temperature": 0}
RAMBLING = {"temperature": 0, "logit_bias": {str(ord("x")): 100}}
SCHEMA = {
    "type": "object",
    "properties": {"x": {"enum": [1, 2]}},
    "required": ["x"],
    "additionalProperties": False,
}
BOTH = [("weather", {"city": "Å", "unit": "C"}), ("weather_now", {})]
CALLS = (
    f"<tool_call>\n{json.dumps({'name': x, 'arguments': y}, ensure_ascii=False)}\n</tool_call>"
    for x, y in BOTH
)
QWEN = FAMILIES["qwen3"]._replace(
    reply="<think>Hm.</think>So." + "\n".join(CALLS), reasoning="Hm.", content="So."
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's /v1/completions


def true_logprobs(ids):
    logits = tiny.llama_logits(*tiny.llama(), ids, neox=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.fixture(scope="module")
def answer(model):
    return "".join(model.generate(HI, 12, temperature=0))


@pytest.fixture(scope="module")
def qwen_server(tmp_path_factory, need):
    with serving(
        families.load(tmp_path_factory.mktemp("qwen") / "m", QWEN, need("cpu"))
    ) as running:
        yield running


@pytest.fixture
def qwen(qwen_server, monkeypatch):
    """It reasons, says a sentence, and makes two calls, if its grammar lets it."""
    script, choose, places = [*families.tokens(QWEN, QWEN.reply), 263], Sampler.choose, {}

    def scripted(self, logits):
        places[self] = at = places.get(self, -1) + 1
        return choose(self, np.where(np.arange(len(logits)) == script[at], 1e3, logits))

    monkeypatch.setattr(Sampler, "choose", scripted)
    return qwen_server


def test_a_chat_is_the_models_reply_whole_or_streamed(server, model, answer):
    create = server.openai.chat.completions.create
    whole = create(messages=HI, max_tokens=12, n=2, **GREEDY)
    assert [(x.message.content, x.finish_reason) for x in whole.choices] == [(answer, "length")] * 2
    prompt = len(model.tokenizer.encode_chat(HI))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt, 24)
    options = {
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_completion_tokens": 12,
    }
    *chunks, last = create(messages=HI, **options, **GREEDY)
    assert "".join(x.choices[0].delta.content or "" for x in chunks) == answer
    assert [x.choices[0].finish_reason for x in chunks[-2:]] == [None, "length"]
    assert last.usage.prompt_tokens_details.cached_tokens == prompt - 1
    (cut,) = create(messages=HI, stop=answer[5:8], **GREEDY).choices
    assert (cut.message.content, cut.finish_reason) == (answer[: answer.index(answer[5:8])], "stop")


def test_a_seed_and_the_sampling_fields_reach_the_engine(server, model):
    options = {"seed": 3, "temperature": 1.5, "top_p": 0.9, "presence_penalty": 1.0}
    more = {"top_k": 7, "min_p": 0.0, "repetition_penalty": 1.2}
    expected = "".join(model.generate(HI, 12, logit_bias={70: 2.0}, **options, **more))
    reply = server.openai.chat.completions.create(
        model="any", messages=HI, max_tokens=12, logit_bias={"70": 2}, extra_body=more, **options
    )
    assert reply.choices[0].message.content == expected


def test_a_chat_has_logprobs(server, model):
    options = {"messages": HI, "max_tokens": 3, "logprobs": True, "top_logprobs": 2, **GREEDY}
    entries = server.openai.chat.completions.create(**options).choices[0].logprobs.content
    best = np.sort(true_logprobs(model.tokenizer.encode_chat(HI))[-1])[::-1]
    assert [x.logprob for x in entries[0].top_logprobs] == pytest.approx(best[:2], abs=1e-4)
    chunks = [
        x.choices[0].logprobs for x in server.openai.chat.completions.create(stream=True, **options)
    ]
    assert [y.bytes for x in chunks if x for y in x.content] == [x.bytes for x in entries]


@pytest.mark.parametrize("most", [0, 1])
def test_a_completion_scores_the_prompts_that_it_echoes(server, most):
    prompts = [[x % 128 for x in tiny.TOKENS], [70, 71], [72]]
    body = {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": most, "temperature": 0}
    for ids, choice in zip(prompts, server.ask("/v1/completions", body)[1]["choices"], strict=True):
        true, found = true_logprobs(ids), choice["logprobs"]
        expected = [*true[range(len(ids) - 1), ids[1:]], *[true[-1].max()] * most]
        assert found["token_logprobs"][0] is None
        assert found["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
        for top, row in zip(found["top_logprobs"][1:], true):
            assert list(top.values())[:2] == pytest.approx(np.sort(row)[:-3:-1], abs=1e-4)
        assert choice["text"].startswith(bytes(ids).decode())
        assert found["text_offset"][: len(ids)] == list(range(len(ids)))


def test_a_completion_continues_text_whole_or_streamed(server, model):
    expected = ["".join(model.generate(x, 16, temperature=0)) for x in ("cd", "ef")]
    whole = server.openai.completions.create(prompt=["cd", "ef"], **GREEDY)
    assert [x.text for x in whole.choices] == expected
    loose = server.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    chunks = loose.completions.create(prompt="cd", echo=True, stream=True, **GREEDY)
    assert "".join(x.choices[0].text for x in chunks) == "cd" + expected[0]


def test_each_api_enforces_a_schema(server):
    form = {"type": "json_schema", "name": "x", "schema": SCHEMA}
    chat = server.openai.chat.completions.create(
        model="any", messages=HI, response_format={"type": "json_schema", "json_schema": form}
    )
    response = server.openai.responses.create(model="any", input="Hi", text={"format": form})
    message = server.anthropic.messages.create(
        model="any",
        messages=HI,
        max_tokens=500,
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
    )
    for text in (chat.choices[0].message.content, response.output_text, message.content[0].text):
        assert json.loads(text) in ({"x": 1}, {"x": 2})


def test_a_chat_streams_reasoning_and_calls(qwen):
    options = {"messages": HI, "tools": TOOLS, **GREEDY}
    with qwen.openai.chat.completions.stream(
        **options | {"tools": openai.omit}, extra_body={"tools": TOOLS}
    ) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, qwen.openai.chat.completions.create(**options)):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == (QWEN.reasoning, QWEN.content)
        assert [
            (x.function.name, json.loads(x.function.arguments)) for x in message.tool_calls
        ] == BOTH
        assert reply.choices[0].finish_reason == "tool_calls"
    results = [
        {"role": "tool", "tool_call_id": x.id, "content": "Rain"} for x in message.tool_calls
    ]
    later = qwen.openai.chat.completions.create(
        **options | {"messages": [*HI, message, *results]}, max_tokens=1
    )
    assert later.usage.prompt_tokens > reply.usage.prompt_tokens


def test_a_response_streams_reasoning_and_calls(qwen):
    tools = [{"type": "function", "strict": False, "parameters": {}} | x["function"] for x in TOOLS]
    with qwen.openai.responses.stream(input="Hi", tools=tools, **GREEDY) as stream:
        events, response = list(stream), stream.get_final_response()
    assert [x.sequence_number for x in events] == list(range(len(events)))
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == (QWEN.reasoning, QWEN.content)
    assert [(x.name, json.loads(x.arguments)) for x in calls] == BOTH
    deltas = [x.delta for x in events if x.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == "".join(x.arguments for x in calls)

    outputs = [
        {"type": "function_call_output", "call_id": x.call_id, "output": "Rain"} for x in calls
    ]
    later = qwen.openai.responses.create(
        input=[*HI, *response.output, *outputs], tools=tools, max_output_tokens=1, **GREEDY
    )
    made = [
        {
            "id": x.call_id,
            "type": "function",
            "function": {"name": x.name, "arguments": x.arguments},
        }
        for x in calls
    ]
    same = [
        *HI,
        {"role": "assistant", "content": QWEN.content, "tool_calls": made},
        *[{"role": "tool", "content": "Rain"}] * 2,
    ]
    _, encoded = qwen.engine.model.encode_turn(same, {"tools": TOOLS})
    assert (later.status, later.usage.input_tokens) == ("incomplete", len(encoded.ids))


def test_a_response_is_the_models_reply(server, answer):
    options = {"input": "Hi", "max_output_tokens": 12, "top_logprobs": 1, **GREEDY}
    response = server.openai.responses.create(**options)
    assert (response.output_text, response.incomplete_details.reason) == (
        answer,
        "max_output_tokens",
    )
    assert response.output[0].content[0].logprobs
    lines = server.ask("/v1/responses", options | {"stream": True})[1].splitlines()
    events = [
        TypeAdapter(ResponseStreamEvent).validate_json(x[6:]) for x in lines if x[:5] == "data:"
    ]
    assert "".join(x.delta for x in events if x.type == "response.output_text.delta") == answer


def test_a_message_is_the_models_reply(server, model, answer):
    options = {"model": "any", "messages": HI, "max_tokens": 12, "extra_body": {"temperature": 0}}
    with server.anthropic.messages.stream(**options) as stream:
        assert "".join(stream.text_stream) == answer
    message = server.anthropic.messages.create(**options)
    assert (message.content[0].text, message.stop_reason) == (answer, "max_tokens")
    count = server.anthropic.messages.count_tokens(model="any", messages=HI).input_tokens
    assert count == len(model.tokenizer.encode_chat(HI))
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (1, count - 1)
    cut = server.anthropic.messages.create(**options, stop_sequences=["never", answer[5:8]])
    assert (cut.stop_reason, cut.stop_sequence) == ("stop_sequence", answer[5:8])
    begun = server.anthropic.messages.create(
        **options | {"messages": [*HI, {"role": "assistant", "content": "cd"}]}
    )
    ids = model.tokenizer.encode_chat(HI, "cd")
    assert begun.content[0].text == "".join(model.generate(ids, 12, temperature=0))


def test_a_message_streams_thinking_and_tool_use(qwen):
    tools = [
        {"name": "weather", "input_schema": WEATHER},
        {"name": "weather_now", "input_schema": {"type": "object"}},
    ]
    options = {"model": "any", "messages": HI, "max_tokens": 999, "tools": tools}
    options["thinking"] = {"type": "enabled", "budget_tokens": 500}
    with qwen.anthropic.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, qwen.anthropic.messages.create(**options)):
        thought, text, *uses = message.content
        assert (thought.thinking, text.text) == (QWEN.reasoning, QWEN.content)
        assert ([(x.name, x.input) for x in uses], message.stop_reason) == (BOTH, "tool_use")
    results = [{"type": "tool_result", "tool_use_id": x.id, "content": "Rain"} for x in uses]
    turns = [
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": results},
    ]
    assert (
        qwen.anthropic.messages.create(
            **options | {"messages": HI + turns, "max_tokens": 1}
        ).usage.output_tokens
        == 1
    )


@pytest.fixture(scope="module")
def thinker(tmp_path_factory, need):
    """Its prompt opens the reasoning, and with `RAMBLING` it never ends that."""
    folder = families.write(tmp_path_factory.mktemp("thinker") / "m", FAMILIES["qwen3.5"])
    with serving(llm.load(folder, need("cpu"), precision="exact", threads=1)) as running:
        yield running


def test_each_api_limits_the_reasoning(thinker, monkeypatch):
    monkeypatch.setitem(EFFORTS, "low", 3)
    usual = {"model": "any", "extra_body": RAMBLING}
    chat = thinker.openai.chat.completions.create(
        messages=HI, max_tokens=20, reasoning_effort="low", **usual
    )
    message = chat.choices[0].message
    assert (message.reasoning_content, message.content) == ("xxx", "x" * 9)  # </think> takes 8
    response = thinker.openai.responses.create(
        input="Hi", max_output_tokens=20, reasoning={"effort": "low", "summary": "auto"}, **usual
    )
    assert (response.output[0].content[0].text, response.output_text) == ("xxx", "x" * 9)
    for fields, count in (
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, 7),
        ({"output_config": {"effort": "low"}}, 3),
    ):
        message = thinker.anthropic.messages.create(messages=HI, max_tokens=20, **fields, **usual)
        thought, text = message.content
        assert (thought.thinking, text.text) == ("x" * count, "x" * (12 - count))


def test_thinking_that_is_omitted_comes_back_in_its_signature(thinker, monkeypatch):
    options = {"model": "any", "messages": HI, "max_tokens": 20, "extra_body": RAMBLING}
    options["thinking"] = {"type": "enabled", "budget_tokens": 4, "display": "omitted"}
    with thinker.anthropic.messages.stream(**options) as stream:
        thought, text = stream.get_final_message().content
    assert thought == thinker.anthropic.messages.create(**options).content[0]
    assert (thought.thinking, text.text) == ("", "x" * 8)
    model, given = thinker.engine.model, []
    encode = model.encode_turn
    monkeypatch.setattr(model, "encode_turn", lambda *x: given.append(x[0]) or encode(*x))
    later = [*HI, {"role": "assistant", "content": [thought, text]}, *HI]
    thinker.anthropic.messages.count_tokens(model="any", messages=later)
    assert given[0][1]["reasoning_content"] == "xxxx"


def test_the_cache_can_be_declined_and_every_chunk_can_have_the_usage(server):
    options = {"prompt": "cdefg" * 8, "max_tokens": 2, **GREEDY}
    replies = [
        server.openai.completions.create(**options, extra_body={"cache_prompt": x})
        for x in (True, True, False, False)
    ]
    cached = [x.usage.prompt_tokens_details.cached_tokens > 0 for x in replies]
    assert cached[1:] == [True, False, False]
    del options["prompt"]
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.openai.chat.completions.create(
        messages=HI, stream=True, stream_options=usage, **options
    )
    counts = [x.usage.completion_tokens for x in chunks]
    assert (counts[0], counts[-1], sorted(counts)) == (0, 2, counts)


def test_the_model_is_listed_and_tokenises(server):
    assert [x.id for x in server.openai.models.list()] == ["tiny"]
    assert server.openai.models.retrieve("tiny").max_model_len == 2048
    assert server.ask("/health") == (200, {"status": "ok"})
    assert server.ask("/tokenize", {"content": "a c", "add_special": True})[1] == {
        "tokens": [262, 259, 256, 99]
    }
    pieces = server.ask("/tokenize", {"content": "aé", "with_pieces": True})[1]["tokens"]
    assert [x["piece"] for x in pieces] == [" a", [0xC3], [0xA9]]
    assert server.ask("/detokenize", {"tokens": [259, 256, 99]})[1] == {"content": "a c"}
    before = server.metric("llamacpp:tokens_predicted_total")
    server.openai.completions.create(prompt="cd", max_tokens=3, **GREEDY)
    assert server.metric("llamacpp:tokens_predicted_total") == before + 3


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
OLD_CALL = {"role": "assistant", "content": "", "function_call": {"name": "f", "arguments": "{}"}}
DEFERRED = {"name": "f", "defer_loading": True}


@pytest.mark.parametrize(
    ("path", "fields", "reason"),
    [
        ("chat/completions", {"mirostat": 2}, "mirostat"),
        ("chat/completions", {"modalities": ["audio"]}, "modalities"),
        ("chat/completions", {"messages": IMAGE}, "only text"),
        ("chat/completions", {"messages": []}, "expected a list"),
        ("chat/completions", {"n": 129}, "n: "),
        ("chat/completions", {"temperature": -1}, "temperature"),
        ("chat/completions", {"temperature": "1"}, "temperature"),
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"stop": ["x"] * 33}, "stop"),
        ("chat/completions", {"reasoning_effort": "high"}, "does not reason"),
        ("chat/completions", {"messages": [*HI, OLD_CALL]}, "messages.1.function_call"),
        ("chat/completions", {"max_tokens": 1, "max_completion_tokens": 2}, "differs"),
        ("chat/completions", {"response_format": {"type": "xml"}}, "response_format"),
        ("chat/completions", {"json_schema": {"type": "wrong"}}, "json_schema"),
        ("chat/completions", {"json_schema": {"title": "x" * 2**18}}, "256 KiB"),
        ("completions", {"prompt": [1] * 2049}, "2049 tokens > 2048"),
        ("completions", {"prompt": "c" * 10**5}, r"about 100\d+ tokens > 2048"),
        ("chat/completions", {"messages": [{**HI[0], "content": "c" * 10**5}]}, "about .* > 2048"),
        ("chat/completions", {"chat_template_kwargs": {"x": 1}}, "the template has no use for x"),
        ("completions", {"prompt": [264]}, "outside the vocabulary"),
        ("completions", {"prompt": [[1], 2.5]}, "prompt"),
        ("completions", {"prompt": []}, "empty"),
        ("completions", {"prompt": ["a"] * 65, "n": 2}, "at most 128"),
        ("completions", {"suffix": "x"}, "suffix"),
        ("completions", {"best_of": 2}, "best_of"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"reasoning": {"effort": "low"}}, "does not reason"),
        ("responses", {"reasoning": {"summary": "concise"}}, "summary"),
        ("responses", {"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        ("responses", {"tools": [DEFERRED | {"type": "function"}]}, "defer_loading"),
        ("responses", {"truncation": "auto"}, "truncation"),
        ("responses", {"tools": [{"type": "web_search"}]}, "only functions"),
    ],
    ids=lambda x: str(x)[:24],
)
def test_what_is_not_honoured_is_refused(server, path, fields, reason):
    usual = {
        "chat/completions": {"messages": HI},
        "completions": {"prompt": "a"},
        "responses": {"input": "a"},
    }
    with pytest.raises(openai.BadRequestError, match=reason) as caught:
        server.openai.post(path, body=usual[path] | fields, cast_to=object)
    assert caught.value.type == "invalid_request_error"
    assert (caught.value.code == "context_length_exceeded") == ("2048" in reason)


def test_anthropics_errors_have_its_shape(server):
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    usual = {"model": "any", "messages": HI, "max_tokens": 1}
    idle = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    assert server.anthropic.messages.create(**usual, **idle).usage.output_tokens == 1
    for fields, reason in (
        ({"messages": image}, "image"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, "prompt is too long"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "does not reason"),
        ({"output_config": {"effort": "low"}}, "output_config.effort"),
        ({"tools": [DEFERRED | {"input_schema": {}}]}, "defer_loading"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=reason) as caught:
            server.anthropic.messages.create(**usual | fields)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
            "error",
            "invalid_request_error",
        )
