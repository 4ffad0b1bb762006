"""The routes of one model. `guard.py` stands before them."""

import time
from collections.abc import Callable

import prometheus_client
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from ggpy import llm
from ggpy.llm.embedding import EmbeddingModel
from ggpy_tools.server import bodies
from ggpy_tools.server.answers import Answer, Writer
from ggpy_tools.server.apis import (
    anthropic,
    chat,
    completions,
    embeddings,
    openai,
    responses,
    tokens,
)
from ggpy_tools.server.base_engine import BaseEngine
from ggpy_tools.server.bodies import AnyBody, Object
from ggpy_tools.server.embedding_engine import EmbeddingEngine
from ggpy_tools.server.engine import Engine
from ggpy_tools.server.errors import ApiError
from ggpy_tools.server.guard import HEALTH
from ggpy_tools.server.settings import Settings

_CHAT, _COMPLETIONS, _RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_MESSAGES, _COUNT = "/v1/messages", "/v1/messages/count_tokens"
_EMBEDDINGS, _RERANK = "/v1/embeddings", "/v1/rerank"


def engine_for(model: llm.Model, settings: Settings) -> BaseEngine:
    if isinstance(model, EmbeddingModel):
        return EmbeddingEngine(model, settings)
    return Engine(model, settings)


def application(engine: BaseEngine) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    model, spelling = engine.model, openai.Spelling(engine.model)

    def post(
        path: str, kind: type[AnyBody], make: Callable[[AnyBody, str], Response | Object]
    ) -> None:
        """`make` gets the body and the salt of its key, and runs in a thread."""

        async def endpoint(request: Request) -> Response:
            body = await bodies.read(request, kind)
            made = await engine.prepare(lambda: make(body, bodies.salt_of(request)))
            return made if isinstance(made, Response) else JSONResponse(made)

        app.add_route(path, endpoint, ["POST"])

    if isinstance(engine, Engine):
        role = "a model that writes text"

        def reply(path: str, kind: type[AnyBody], write: Callable[[AnyBody, str], Writer]) -> None:
            post(
                path,
                kind,
                lambda x, salt: Answer(engine, write(x, salt), getattr(x, "stream", False)),
            )

        reply(_CHAT, chat.ChatBody, lambda *x: chat.ChatWriter(engine, spelling, *x))
        reply(
            _COMPLETIONS,
            completions.CompletionBody,
            lambda *x: completions.CompletionWriter(engine, spelling, *x),
        )
        reply(
            _RESPONSES,
            responses.ResponseBody,
            lambda *x: responses.ResponseWriter(engine, spelling, *x),
        )
        reply(_MESSAGES, anthropic.MessagesBody, lambda *x: anthropic.MessagesWriter(engine, *x))
        post(_COUNT, anthropic.CountBody, lambda body, _: anthropic.count_tokens(engine, body))
    elif isinstance(engine, EmbeddingEngine) and engine.model.is_cross_encoder:
        role = f"a cross-encoder, for {_RERANK}"
        post(_RERANK, embeddings.RerankBody, lambda body, _: embeddings.rerank(engine, body))
    else:
        assert isinstance(engine, EmbeddingEngine)
        role = f"an embedding model, for {_EMBEDDINGS}"
        post(_EMBEDDINGS, embeddings.EmbeddingBody, lambda body, _: embeddings.embed(engine, body))

    async def unable(request: Request) -> Response:
        path = request.scope["path"]
        raise ApiError(400, f"{engine.settings.name} cannot answer {path}: it is {role}", "model")

    for path in (_CHAT, _COMPLETIONS, _RESPONSES, _MESSAGES, _COUNT, _EMBEDDINGS, _RERANK):
        app.add_route(path, unable, ["POST"])  # a route that was added above goes first

    post("/tokenize", tokens.TokenizeBody, lambda body, _: tokens.tokenize(model, spelling, body))
    post("/detokenize", tokens.DetokenizeBody, lambda body, _: tokens.detokenize(model, body))

    name, now = engine.settings.name, time.time()
    card = {
        "id": name,
        "object": "model",
        "created": int(now),
        "owned_by": "ggpy",
        "max_model_len": model.context,
    }
    # The same list serves Anthropic's clients.
    card |= {
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now)),
    }

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse(
            {"object": "list", "data": [card], "has_more": False, "first_id": name, "last_id": name}
        )

    @app.get("/v1/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        if wanted != name:
            raise ApiError(404, f"the only model here is {name}", "model", "model_not_found")
        return JSONResponse(card)

    @app.get(HEALTH[0])
    @app.get(HEALTH[1])
    async def health() -> Response:
        if not await engine.is_healthy():
            raise ApiError(503, "the model cannot run a step; the server's log says why")
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(engine.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            hint = "; OpenAI's base URL ends in /v1, and Anthropic's does not"
            error = ApiError(error.status_code, error.detail + hint * (error.status_code == 404))
        known = error if isinstance(error, ApiError) else ApiError(500, "the server has a fault")
        return known.response(request.scope)

    return app
