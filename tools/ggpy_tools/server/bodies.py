"""Reading a request's body, and the fields that the APIs share."""

import asyncio
import json
import math
import secrets
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic
import pydantic_core
from fastapi import Request
from pydantic import Field
from starlette.requests import ClientDisconnect

from ggpy_tools.server import settings
from ggpy_tools.server.errors import ApiError, refusal
from ggpy_tools.server.guard import SALT
from ggpy_tools.server.settings import Settings

Object = dict[str, Any]
Count = Annotated[int, Field(ge=1, le=settings.MOST_REPLIES)]
Length = Annotated[int, Field(ge=-1, lt=2**31)]
Stop = Annotated[str, Field(max_length=settings.LONGEST_STOP)]
Stops = Annotated[list[Stop], Field(max_length=settings.MOST_STOPS)]

AnyBody = TypeVar("AnyBody", bound="Body")

_AS_NAMED = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "repeat_last_n"),
    *("presence_penalty", "frequency_penalty", "json_schema", "regex", "grammar"),
)
_BANNED = -100  # OpenAI's least bias


class Body(pydantic.BaseModel):
    """An unknown field is refused, since it might have changed the answer. Null is as if absent."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    IGNORED: ClassVar[tuple[str, ...]] = ()
    """Fields that change no answer."""
    ONLY: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields that are not supported, with the values that ask for nothing."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {x: y for x, y in given.items() if y is not None and x not in cls.IGNORED}
        for name, idle in cls.ONLY.items():
            if name in given and given.pop(name) not in idle:
                raise refusal(name, "this server does not support that value")
        return given

    def either(self, name: str, alias: str) -> Any:
        """The value of a field that has two names."""
        values = {getattr(self, name), getattr(self, alias)} - {None}
        if len(values) > 1:
            raise refusal(alias, f"it differs from {name}, which means the same")
        return next(iter(values), None)


class Sampling(Body):
    """With the options of llama-server and vLLM that ggpy has."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Length | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    json_schema: Object | None = None
    regex: str | None = None
    grammar: str | None = None
    cache_salt: str = ""
    cache_prompt: bool = True

    def options(self, served: Settings, salt: str, **more: Any) -> Object:
        """For the engine. `more` has what the API spells in its own way."""
        given = {name: getattr(self, name) for name in _AS_NAMED}
        given["top_k"] = self.top_k and max(self.top_k, 0)
        given["seed"] = self.seed if self.seed in (None, -1) else (self.seed or 0) % 2**64
        given["repetition_penalty"] = self.either("repetition_penalty", "repeat_penalty")
        biases = {int(x): -math.inf if y <= _BANNED else y for x, y in self.logit_bias.items()}
        own_salt = self.cache_salt if self.cache_prompt else secrets.token_hex()
        given |= {"logit_bias": biases or None, "cache_salt": f"{salt}:{own_salt}"}
        if more.get("json_schema") is not None and self.json_schema is not None:
            raise refusal("json_schema", "it cannot be used together with a format")
        given = {x: y for x, y in (*given.items(), *more.items()) if y is not None}
        schemas = [given.get(x) for x in ("json_schema", "regex", "grammar", "tools")]
        schemas.append(given.get("chat_template_kwargs", {}).get("tools"))
        if any(schemas) and len(json.dumps(schemas)) > settings.MOST_SCHEMA_BYTES:
            most = settings.MOST_SCHEMA_BYTES >> 10
            raise ApiError(400, f"the tools, schemas and grammars may take at most {most} KiB")
        return served.sampling | given


class Chatting(Sampling):
    chat_template_kwargs: Object = {}

    def options(self, served: Settings, salt: str, **more: Any) -> Object:
        """What a request says about reasoning goes before the server's default."""
        defaults = dict(served.variables)
        if more.get("reasoning_effort") or more.get("reasoning_budget") is not None:
            defaults.pop("enable_thinking", None)
            defaults.pop("reasoning_effort", None)
        variables = defaults | self.chat_template_kwargs
        return super().options(served, salt, chat_template_kwargs=variables, **more)


def most_tokens(served: Settings, asked: int | None) -> int | None:
    return min((x for x in (asked, served.most_tokens) if x is not None and x >= 0), default=None)


def salt_of(request: Request) -> str:
    return request.scope[SALT]


async def read_bytes(request: Request) -> bytes:
    too_large = ApiError(413, f"a body may take at most {settings.MOST_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > settings.MOST_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(settings.BODY_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > settings.MOST_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "the body did not arrive") from None
    return bytes(data)


async def read(request: Request, kind: type[AnyBody]) -> AnyBody:
    try:
        given = pydantic_core.from_json(await read_bytes(request), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    return checked(kind, given)


def checked(kind: type[AnyBody], given: Any, where: str = "") -> AnyBody:
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as failure:
        error = max(failure.errors(include_input=False), key=lambda x: len(x["loc"]))
    places = [
        str(x)[:64] for x in (where, *error["loc"]) if str(x).isidentifier() or isinstance(x, int)
    ]
    is_unknown = error["type"] == "extra_forbidden"
    raise refusal(
        ".".join(places) or "body",
        "this server does not support it" if is_unknown else error["msg"],
    )


def schema_of(form: Object | None, where: str) -> Object | None:
    """The JSON schema that a `response_format` or the like asks for."""
    kind = form.get("type") if form else "text"
    if not form or kind == "text":
        return None
    inner = form.get("json_schema", form)
    schema = inner.get("schema") if isinstance(inner, dict) else None
    if kind == "json_object" and schema is None:
        return {"type": "object"}
    if kind not in ("json_schema", "json_object") or not isinstance(schema, dict):
        raise refusal(
            where, 'expected the type "text", "json_object", or "json_schema" with a schema'
        )
    return schema
