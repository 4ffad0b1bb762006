"""Reads a row's fields. A field that would change the result is either used or refused."""

import difflib
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ggpy_tools.batch import values
from ggpy_tools.batch.values import UnusableError, expect, is_missing
from ggpy_tools.settings import CONSTRAINTS, MOST_LOGPROBS, MOST_SAMPLES, SAMPLING_FLAGS

PROMPTS = ("prompt", "messages", "text")
SAMPLING = (*SAMPLING_FLAGS, "seed")
VARIABLES = ("tools", "documents", "enable_thinking", "add_generation_prompt")
_SETTINGS = (
    *(*SAMPLING, *VARIABLES, "max_tokens", "stop", "system_prompt", "chat_template_kwargs"),
    *("n", "logprobs", "top_logprobs", "choices"),
)
# Other engines' names for the same settings.
_SYNONYMS = {
    **dict.fromkeys(["max_completion_tokens", "max_new_tokens", "max_output_tokens"], "max_tokens"),
    **dict.fromkeys(["n_predict", "num_predict"], "max_tokens"),
    **dict.fromkeys(["stop_sequences", "stop_strings"], "stop"),
    **dict.fromkeys(["system", "system_message"], "system_prompt"),
    **dict.fromkeys(["n_cmpl", "num_return_sequences"], "n"),
    **dict.fromkeys(["response_format", "guided_json"], "json_schema"),
    "repeat_penalty": "repetition_penalty",
    "n_probs": "top_logprobs",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "completions": "choices",
}
# Other engines' settings that ggpy lacks, each with the values that ask for nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["best_of", "num_beams"], (1,)),
    **dict.fromkeys(["tfs_z", "length_penalty", "guidance_scale"], (1,)),
    **dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"], (0,)),
    **dict.fromkeys(["min_tokens", "min_new_tokens", "top_a", "no_repeat_ngram_size"], (0,)),
    **dict.fromkeys(["echo", "ignore_eos", "use_beam_search"], (False,)),
    **dict.fromkeys(["continue_final_message", "include_stop_str_in_output"], (False,)),
    **dict.fromkeys(["stop_token_ids", "allowed_token_ids", "bad_words"], ()),
    **dict.fromkeys(["structured_outputs", "guided_choice", "suffix", "functions"], ()),
    **dict.fromkeys(["chat_template", "reasoning_effort", "truncate_prompt_tokens", "lora"], ()),
    **dict.fromkeys(["prompt_logprobs", "top_n_sigma", "samplers"], ()),
    **dict.fromkeys(["do_sample", "skip_special_tokens"], (True,)),
    "tool_choice": ("auto",),
}
_NEAR_MISSES = {"temp": "temperature", "continuation": "completion", "max_length": "max_tokens"}
_SWITCHES = ("raw", "think", "thinking")  # settings if true or false, and else data
_GROUPS = (
    *("options", "parameters", "params", "settings", "config", "kwargs", "body", "extra_body"),
    *("sampling", "sampling_params", "generation_config", "generation_kwargs", "gen_kwargs"),
)
# A score is that of the model's own distribution, which these values leave as it is.
NEUTRAL_IN_SCORES = {
    "temperature": (0, 1),
    "top_k": (0,),
    "top_p": (1,),
    "min_p": (0,),
    "typical_p": (1,),
    "repetition_penalty": (1,),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "top_logprobs"], (0,)),
    **dict.fromkeys(["logit_bias", *CONSTRAINTS], ()),
}
_ONLY_FOR_REPLIES = ("max_tokens", "seed", "stop", "n", "repeat_last_n")
_OFTEN_DATA = ("n", "regex")  # they are, if --keep names them


class Request(NamedTuple):
    """What the model is asked for one row."""

    line: int
    prompt: Any = None
    completion: Any = None
    settings: Mapping[str, Any] = {}
    problem: str | None = None  # why the row is bad, if reading it shows that


def spelled(name: str) -> str:
    """The same for `max_tokens`, `maxTokens` and `Max Tokens`."""
    return re.sub(r"[\s_-]", "", name).lower()


_KNOWN = {
    **{spelled(x): x for x in (*_SETTINGS, *_LACKING, *_SWITCHES, *_GROUPS, "completion")},
    **{spelled(x): meant for x, meant in _SYNONYMS.items()},
}
_LONG_NAMES = [x for x, name in _KNOWN.items() if len(x) >= 8 and name not in _GROUPS]


class Fields:
    """Reads rows for a job with these `--field`, `--score`, `--keep` and `--ignore`."""

    def __init__(
        self, field: str | None, score: bool, kept: Iterable[str], ignored: Iterable[str]
    ) -> None:
        self.prompts = PROMPTS if field is None else (field,)
        self._score = score
        self._kept, self._ignored = {*map(spelled, kept)}, {*map(spelled, ignored)}
        self._meaning = functools.lru_cache(4096)(self._find_meaning)

    def is_prompt(self, name: str) -> bool:
        return spelled(name) in map(spelled, self.prompts)

    def is_data(self, name: str) -> bool:
        return self._meaning(name) is None

    def request(self, line: int, row: dict[str, Any]) -> Request:
        found: dict[str, list[str]] = {}
        for name, value in row.items():
            if (meaning := self._meaning(name)) and not is_missing(value):
                found.setdefault(meaning, []).append(name)
        if not (prompts := found.pop("prompt", None)):
            wanted = " or ".join(map(repr, self.prompts))
            return Request(line, problem=f"it has no {wanted}; --field names the prompt's field")
        order = [*map(spelled, self.prompts)]
        first, *others = sorted(
            prompts, key=lambda x: (x not in self.prompts, order.index(spelled(x)))
        )
        problems = [
            f"it has both {first!r} and {name!r}; --field names the prompt's field"
            for name in others
            if row[name] not in ("", [], row[first])
            and spelled(name) not in self._kept
            and self.prompts != (first,)
        ]
        settings: dict[str, Any] = {}
        for meaning, names in sorted(found.items()):
            if meaning == "choices" and any(row[x] != "" for x in found.get("completion", ())):
                continue  # the row says which one to score
            for name in names:
                try:
                    value = self._value(meaning, name, row[name])
                except UnusableError as error:
                    problems.append(f"{name!r} {error}; if it is only data, add --ignore {name}")
                    continue
                if value is not None and settings.setdefault(meaning, value) != value:
                    problems.append(f"it has both {names[0]!r} and {name!r}")
        prompt = row[first]
        if spelled(first) == "messages" and isinstance(messages := values.parsed(prompt), list):
            prompt = messages
        completion = settings.pop("completion", None)
        return Request(line, prompt, completion, settings, problems[0] if problems else None)

    def _find_meaning(self, name: str) -> str | None:
        """The setting that the name stands for, after a `~` if it only resembles that."""
        if (word := spelled(name)) in self._ignored:
            return None
        if self.is_prompt(name):
            return "prompt"
        if word in _KNOWN:
            return _KNOWN[word]
        near = [meant for x, meant in _NEAR_MISSES.items() if spelled(x) == word]
        if word.isalpha() and len(word) < 40:
            alike = [x for x in _LONG_NAMES if abs(len(x) - len(word)) <= 1]
            near += [_KNOWN[x] for x in difflib.get_close_matches(word, alike, 1, 0.88)]
        return f"~{near[0]}" if near else None

    def _value(self, meaning: str, name: str, value: Any) -> Any:
        """The value to use, or None if the field leaves the result as it is."""
        is_kept, meant = spelled(name) in self._kept, meaning.lstrip("~")
        if meant == "completion":
            if meaning == meant and self._score:
                return value
            if is_kept or value == "" or (meaning != meant and not self._score):
                return None
            if meaning == meant:
                raise UnusableError("needs --score")
        if (meant == "choices" and not self._score) or (is_kept and spelled(name) in _OFTEN_DATA):
            return None
        is_format = spelled(name) == spelled("response_format")
        if meaning == "json_schema" and not is_format and values.parsed(value) == {}:
            return self._checked(meaning, {})  # it allows any JSON
        if value in ("", [], {}) or (self._score and meant in _ONLY_FOR_REPLIES):
            return None
        if meaning != meant:
            raise UnusableError(f"looks like {meant!r}, but is not")
        if meaning == "system_prompt":
            return value
        if meaning in ("grammar", "regex"):
            expect(type(value) is str, "text", value)
            return self._checked(meaning, value)
        if meaning == "choices":
            return values.choices(value)
        if meaning == "stop":
            return values.stop_texts(value)
        if meaning in values.INTEGERS and re.fullmatch(r" *[1-9]\d{0,2}[.,]\d{3} *", str(value)):
            raise UnusableError(f"must hold an integer with no separator, not {value!r}")
        if is_missing(value := values.parsed(value)):
            return None
        if is_format and value not in ([], {}):
            return self._checked(meaning, values.format_schema(value))
        if meaning in _SETTINGS:
            return self._setting(meaning, value)
        if meaning in _GROUPS:
            names = value if isinstance(value, dict) else ()
            if inside := [x for x in names if not self.is_data(x) and not self.is_prompt(x)]:
                raise UnusableError(f"holds {inside[0]!r}, which must be a field of the row itself")
        elif meaning in _SWITCHES:
            if isinstance(value, bool) and (value or meaning != "raw"):
                raise UnusableError("is another engine's switch; see --raw and enable_thinking")
        elif value not in (*_LACKING[meaning], [], {}):
            raise UnusableError("is a setting that ggpy lacks")
        return None

    def _setting(self, name: str, value: Any) -> Any:
        if name == "documents":
            is_for_templates = isinstance(value, list) and all(type(x) is dict for x in value)
            return value or None if is_for_templates else None
        if value in ([], {}):
            return None
        if name in ("enable_thinking", "add_generation_prompt"):
            expect(value in (True, False), "true or false", value)
            return bool(value)
        if name == "tools":
            expect(type(value) is list and all(type(x) is dict for x in value), "objects", value)
        elif name in ("chat_template_kwargs", "json_schema"):
            expect(type(value) is dict, "an object", value)
        elif name == "logit_bias":
            value = values.logit_bias(value)
        elif name != "logprobs" or type(value) is not bool:
            value = values.number(name, value)
            if name == "n":
                expect(1 <= value <= MOST_SAMPLES, f"1 to {MOST_SAMPLES}", value)
            elif name in ("logprobs", "top_logprobs"):
                expect(0 <= value <= MOST_LOGPROBS, f"0 to {MOST_LOGPROBS}", value)
                if self._score and value:
                    raise UnusableError(
                        "asks for the likeliest tokens, which --score does not give"
                    )
        return self._checked(name, value)

    def _checked(self, name: str, value: Any) -> Any:
        if self._score and name in NEUTRAL_IN_SCORES and value is not None:
            if value not in NEUTRAL_IN_SCORES[name]:
                raise UnusableError("does not apply to --score")
            return None
        return value
