"""Valid bodies with one value replaced by another of any type. None may cause a 500."""

import copy
import random

import pytest

from tests.llm.chat import families
from tests.llm.chat.families import FAMILIES, TOOLS, WEATHER
from tests.tools.server.serving import HI, serving

JUNK = [
    None,
    True,
    -1,
    0,
    2**70,
    1e308,
    "",
    "x",
    "\x00<[1]>",
    "#",
    [],
    [[]],
    [None],
    ["x"],
    {},
    {"$ref": "#"},
    {"type": []},
]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "c"}]},
            {"role": "developer", "content": "d"},
            {"role": "assistant", "content": "e", "reasoning_content": "f", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "g"},
        ],
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "reasoning_effort": "none",
        "chat_template_kwargs": {"enable_thinking": False},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [1]}}},
    },
    "/v1/completions": {
        "prompt": [[1, 2], "c"],
        "echo": True,
        "logprobs": 1,
        "stop": ["x"],
        "seed": 1,
        "logit_bias": {"1": 1},
        "temperature": 1,
        "top_k": 1,
        "repeat_penalty": 2,
        "repeat_last_n": 1,
        "regex": "c+",
    },
    "/v1/responses": {
        "input": [*HI, {"type": "function_call", "call_id": "1", **CALL["function"]}],
        "tools": [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": True}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "weather"}]},
        "text": {"format": {"type": "json_object"}},
    },
    "/v1/messages": {
        "max_tokens": 1,
        "messages": [
            {"role": "assistant", "content": [USE]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
            {"role": "assistant", "content": "c"},
        ],
        "tools": [{"name": "weather", "input_schema": WEATHER}],
        "stop_sequences": ["x"],
        "thinking": {"type": "disabled", "budget_tokens": 0, "display": "omitted"},
        "output_config": {"effort": "high"},
    },
}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "gemma", "mistral", "plain"])
def test_no_value_causes_a_fault(tmp_path, need, name):
    family, dice = FAMILIES.get(name, families.Family("", [], "")), random.Random(name)
    model, faults = families.load(tmp_path / "m", family, need("cpu")), []
    with serving(model, most_tokens=2) as server:
        for path, valid in BODIES.items():
            assert server.ask(path, valid)[0] == 200
            for _ in range(200):
                body = copy.deepcopy(valid)
                holder, key = dice.choice(list(places(body)))
                holder[key] = dice.choice(JUNK)
                if server.ask(path, body)[0] not in (200, 400):
                    faults.append((path, key, holder[key]))
    assert not faults
