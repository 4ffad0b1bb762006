"""Opens the port, and runs an application on it until a signal ends that."""

import asyncio
import socket
from collections.abc import Awaitable

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import ggpy as gg
from ggpy_tools.server.errors import ApiError
from ggpy_tools.server.guard import Guard
from ggpy_tools.server.settings import Access, is_loopback

_IDLE_SECONDS = 75  # longer than clients keep a connection, so that they close it first


def bind(access: Access, port: int) -> socket.socket:
    """Now, so that a port that is taken is known before a model loads."""
    host = access.host
    if not is_loopback(host) and not access.keys:
        raise gg.Error(f"--host {host} needs --api-key, since other machines could use the server")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise gg.Error(f"cannot listen on {host}:{port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # its connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def http_server(app: ASGIApp, access: Access, grace: int | None = None) -> uvicorn.Server:
    """After SIGTERM or Ctrl-C, running replies have `grace` seconds to finish."""
    config = uvicorn.Config(
        Guard(_answering_when_cut(app), access),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=grace,
    )
    return uvicorn.Server(config)


def _answering_when_cut(app: ASGIApp) -> ASGIApp:
    """uvicorn cancels what outlasts the grace, and would give each a 500 and a traceback."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        def sending(message: Message) -> Awaitable[None]:
            nonlocal has_begun
            has_begun = True
            return send(message)

        try:
            await app(scope, receive, sending)
        except asyncio.CancelledError:
            if not has_begun:  # or else the connection is cut, which a client sees as an error
                await ApiError(503, "the server is stopping").response(scope)(scope, receive, send)

    return answer
