"""Sends a reply, whole or as server-sent events, for as long as its client stays."""

import abc
import asyncio
import contextlib
import json
import secrets
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ggpy.llm.scheduler.request import Request
from ggpy_tools.server.engine import Engine, Update
from ggpy_tools.server.errors import ApiError

Event = dict[str, Any] | str

PING_SECONDS = 15
"""Proxies and agents give up on a silent stream, and a long prompt can take minutes."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Writer(abc.ABC):
    """An API's form of a reply. It gets every update, whether or not its events are sent."""

    PING = ": ping\n\n"
    requests: Sequence[Request]

    def opening(self) -> Iterable[Event]:
        return ()

    @abc.abstractmethod
    def add(self, update: Update) -> Iterable[Event]: ...

    @abc.abstractmethod
    def closing(self) -> Iterable[Event]: ...

    @abc.abstractmethod
    def whole(self) -> dict[str, Any]: ...

    def failure(self, error: ApiError) -> Event:
        return error.openai()


class Answer(Response):
    def __init__(self, engine: Engine, writer: Writer, is_streamed: bool) -> None:
        super().__init__()
        self._engine, self._writer, self._is_streamed = engine, writer, is_streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = self._stream(send) if self._is_streamed else self._whole(scope, receive, send)
        await while_connected(sending, receive)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = self._writer
        try:
            async with contextlib.aclosing(self._engine.run(writer.requests, False)) as news:
                async for updates in news:  # a long reply takes a while to read
                    await asyncio.to_thread(self._events, updates)
            response = await asyncio.to_thread(lambda: JSONResponse(writer.whole()))
        except ApiError as error:
            response = error.response(scope)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        writer, is_silent = self._writer, True

        async def write(text: str, is_last: bool = False) -> None:
            await send(
                {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}
            )

        async def ping() -> None:
            nonlocal is_silent
            while True:
                await asyncio.sleep(PING_SECONDS)
                if is_silent:
                    await write(writer.PING)
                is_silent = True

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if text := _encoded(writer.opening()):
            await write(text)
        pinging = asyncio.create_task(ping())
        try:
            async with contextlib.aclosing(self._engine.run(writer.requests, True)) as news:
                async for updates in news:
                    if text := _encoded(self._events(updates)):
                        is_silent = False
                        await write(text)
            last = writer.closing()
        except ApiError as error:
            last = [writer.failure(error)]
        finally:
            pinging.cancel()
        await write(_encoded(last), is_last=True)

    def _events(self, updates: list[Update]) -> list[Event]:
        return [event for update in updates for event in self._writer.add(update)]


async def while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Cancel the work if the client leaves. Its body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    async with asyncio.TaskGroup() as tasks:
        working, watching = tasks.create_task(work), tasks.create_task(watch())
        working.add_done_callback(lambda _: watching.cancel())


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _encoded(events: Iterable[Event]) -> str:
    """The APIs whose events have types also name them."""
    text = ""
    for event in events:
        if isinstance(event, str):
            text += f"data: {event}\n\n"
        else:
            name = f"event: {event['type']}\n" if "type" in event else ""
            text += f"{name}data: {_to_json(event)}\n\n"
    return text
