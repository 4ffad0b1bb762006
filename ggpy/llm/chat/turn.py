"""`Turn`: a chat's prompt, the grammar that its reply must follow, and how to read that reply."""

import re
import reprlib
from collections.abc import Iterable
from typing import Any

import ggpy as gg
from ggpy.llm.arguments import check_limit
from ggpy.llm.chat import formats, history
from ggpy.llm.chat.budget import EFFORTS, UNLIMITED_EFFORTS, Budget
from ggpy.llm.chat.formats import Marks, Shape, Tool
from ggpy.llm.chat.grammar import reply_grammar
from ggpy.llm.chat.parser import Reader
from ggpy.llm.engine.reply import Reply
from ggpy.llm.sampling.grammar import check_schema
from ggpy.llm.sampling.sampler import Sampler
from ggpy.llm.sampling.vocabulary import ModelVocabulary
from ggpy.llm.tokenizer import Tokenizer
from ggpy.llm.tokenizer.chat.messages import as_json, check_messages, check_objects

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}}
_HARMONY_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
_LAST_TOKENS = 48  # they hold a delimiter that ends the prompt


class Turn:
    """`messages` and `variables` are for the template. Call `constrain` with the prompt's ids."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Any,
        variables: dict[str, Any],
        *,
        tool_choice: str | dict[str, Any] | None = None,
        allowed_tools: Iterable[str] | None = None,
        parallel_tool_calls: bool | None = None,
        reasoning_effort: str | None = None,
        reasoning_budget: int | None = None,
        prefill: str | None = None,
    ) -> None:
        self._tokenizer, self.prefill = tokenizer, prefill or ""
        template = formats.source_of(tokenizer)
        self.variables = dict(variables)
        tools = as_json("tools", self.variables.pop("tools", None))
        check_objects("tools", tools)
        self._tools = _read_tools(tools or [])
        self._callable, self._must_call = _choose(self._tools, tool_choice, allowed_tools)
        self._is_parallel = parallel_tool_calls is not False and not isinstance(tool_choice, dict)

        calls, self._reasoning = formats.calls_of(template), formats.reasoning_of(template)
        self.messages = history.for_template(check_messages(messages), template, calls)
        if calls is None:
            self.messages = history.with_tools_as_text(self.messages, tools)
        elif tools:
            self.variables["tools"] = tools
        self._calls = (calls or formats.HERMES) if tools else None

        self._budget = check_limit("reasoning_budget", reasoning_budget)
        if reasoning_effort is not None or self._budget is not None:
            self._set_reasoning(template, _check_effort(reasoning_effort))
        if prefill:
            self.variables.setdefault("enable_thinking", False)
        self._shape, self._has_grammar = Shape(Marks({}, [])), False

    def _set_reasoning(self, template: str, effort: str | None) -> None:
        """What the template cannot be told becomes a budget."""
        name = "reasoning_effort" if effort else "reasoning_budget"
        is_on = effort != "none" and self._budget != 0
        if self.variables.get("enable_thinking", is_on) != is_on:
            raise gg.Error(f"{name}: enable_thinking asks for the opposite")
        if is_on and self.prefill:
            raise gg.Error(f"{name}: a reply that has been begun cannot reason first")
        is_harmony = bool(self._reasoning and self._reasoning.answer)
        if "enable_thinking" in template or (is_harmony and not is_on):
            self.variables["enable_thinking"] = is_on
            if not is_on:
                self._budget = None
                return
        is_read = is_on and effort and "reasoning_effort" in template
        if is_on and not self._reasoning and (self._budget or not is_read):
            raise gg.Error(f"{name}: this model does not reason; leave it out")
        if effort and is_read:
            known = _HARMONY_EFFORTS.get(effort, effort) if is_harmony else effort
            if self.variables.setdefault("reasoning_effort", known) != known:
                raise gg.Error(f"{name}: chat_template_kwargs names another")
        elif effort in EFFORTS and (self._budget is None or EFFORTS[effort] < self._budget):
            self._budget = EFFORTS[effort]

    def demote_system(self) -> bool:
        """Make the system messages after the first the user's. Returns whether there were any."""
        later = [x for x in self.messages[1:] if x["role"] == "system"]
        for message in later:
            message["role"] = "user"
        return bool(later)

    def constrain(self, prompt: list[int], options: dict[str, Any]) -> dict[str, Any]:
        """The sampler's options, with a grammar for the whole reply where one is needed."""
        given = [x for x in ("json_schema", "regex", "grammar") if options.get(x) is not None]
        if given and self.prefill:
            raise gg.Error(f"{given[0]}: it cannot continue a reply that has been begun")
        if given not in ([], ["json_schema"]):
            if self._tools:
                raise gg.Error(f"{given[-1]}: it cannot be used together with tools")
            if self._budget:
                raise gg.Error(f"{given[-1]}: it cannot be used with a limit on the reasoning")
            return options
        schema = check_schema(options["json_schema"]) if given else None
        self._shape = shape = self._shape_after(prompt)._replace(is_json=bool(given))
        binds_reasoning = shape.reasoning and (given or self._budget is not None)
        self._has_grammar = bool(shape.calls or shape.answer or binds_reasoning)
        if not self._has_grammar:
            return options
        prelude = self._tokenizer.special_tokens.get(shape.calls.prelude) if shape.calls else None
        try:
            grammar = reply_grammar(
                shape, self._callable, self._must_call, self._is_parallel, schema, prelude
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise gg.Error(f"chat: a schema cannot be used: {error}") from None
        return options | {"json_schema": None, "grammar": grammar}

    @property
    def has_free_text(self) -> bool:
        """Whether the model's own stop texts must end the reply, though it has a grammar."""
        return self._has_grammar and not (self._must_call or self._shape.is_json)

    def limit_reasoning(self, sampler: Sampler, vocabulary: ModelVocabulary) -> None:
        """For a sampler that was made with the options from `constrain`."""
        if self._budget is not None and self._shape.reasoning:
            assert sampler.grammar
            sampler.grammar.steering = Budget.of(self._shape, vocabulary.spelling, self._budget)

    def reader(self, reply: Reply) -> Reader:
        return Reader(self._shape, reply.text_stream())

    def _shape_after(self, prompt: list[int]) -> Shape:
        reasoning, calls = self._reasoning, self._calls
        answer = reasoning.answer if reasoning else ""
        if answer and self.prefill:
            raise gg.Error(
                "prefill: this model's replies start with a header, so none can be begun"
            )
        quote = formats.GEMMA_QUOTE if calls is formats.GEMMA else ""
        delimiters = [*(reasoning or ()), *(calls._replace(prelude="") if calls else ()), quote]
        marks = Marks(self._tokenizer.special_tokens, delimiters)
        end = self._tokenizer.decode(prompt[-_LAST_TOKENS:]).rstrip()
        is_open = bool(reasoning and not self.prefill and end.endswith(reasoning.opening))
        is_off = answer and self.variables.get("enable_thinking") is False  # no prompt closes it
        if reasoning and (is_off or self.prefill or end.endswith(reasoning.closing)):
            reasoning = None
        return Shape(marks, reasoning, is_open, answer, calls, self._tools)


def _check_effort(effort: Any) -> str | None:
    known = (*EFFORTS, *UNLIMITED_EFFORTS)
    if effort is not None and effort not in known:
        raise gg.Error(
            f"reasoning_effort: expected one of {', '.join(known)}; got {reprlib.repr(effort)}"
        )
    return effort


def _read_tools(tools: list[dict[str, Any]]) -> dict[str, Tool]:
    """It fills in what templates expect of each."""
    found = {}
    for at, tool in enumerate(tools):
        if "function" not in tool and "name" in tool:
            tool = tools[at] = {"type": "function", "function": tool}
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise gg.Error(
                f"tools: only functions can be called, not {reprlib.repr(tool.get('type'))}"
            )
        name, schema = function.get("name"), function.get("parameters") or dict(_NO_PARAMETERS)
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name in found:
            raise gg.Error(
                f"tools: {reprlib.repr(name)} must be a name of its own, "
                "of up to 128 letters, digits and the signs _.-"
            )
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise gg.Error(f"tools: the parameters of {name} must be the schema of an object")
        found[name] = Tool(schema, function.pop("strict", None) is True)
        function |= {"description": function.get("description") or "", "parameters": schema}
    return found


def _choose(tools: dict[str, Tool], choice: Any, allowed: Any) -> tuple[list[str], bool]:
    """The tools that may be called, and whether one must be."""
    if isinstance(choice, dict) and choice.get("type") == "function":
        function = choice.get("function", choice)
        choice, allowed = "required", [function.get("name") if isinstance(function, dict) else None]
    if choice not in (None, "auto", "none", "required"):
        raise gg.Error(
            'tool_choice: expected "auto", "none", "required" or '
            f'{{"type": "function", "function": {{"name": ...}}}}, got {reprlib.repr(choice)}'
        )
    names = [] if choice == "none" else list(tools if allowed is None else allowed)
    if unknown := [x for x in names if not isinstance(x, str) or x not in tools]:
        raise gg.Error(f"tool_choice: {reprlib.repr(unknown[0])} is not among the tools")
    if choice == "required" and not names:
        raise gg.Error("tool_choice: a call is required, but there are no tools")
    return names, choice == "required"
