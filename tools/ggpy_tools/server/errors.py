"""Refusals and failures, in the shape of the API that was asked."""

import re
from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse

import ggpy as gg

_ANTHROPIC = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_OPENAI = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_TEMPLATE_PATH = (
    r"^.*: (?=the chat template failed)|(?<=^chat: the template) of .*(?= (has no|leaves))"
)
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message.encode(errors="replace").decode())
        self.status, self.param, self.code = status, param, code or _CODES.get(status)

    def openai(self) -> dict[str, Any]:
        kind = _OPENAI.get(
            self.status, "invalid_request_error" if self.status < 500 else "server_error"
        )
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC.get(
            self.status, "invalid_request_error" if self.status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, scope: Mapping[str, Any]) -> JSONResponse:
        body = self.anthropic() if scope["path"].startswith("/v1/messages") else self.openai()
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return JSONResponse(body, self.status, headers.get(self.status))


def refusal(param: str, reason: str) -> ApiError:
    return ApiError(400, f"{param}: {reason}", param)


def of_input(error: gg.Error) -> ApiError:
    """The engine's messages start with the option that they are about."""
    if isinstance(error, gg.BackendError):
        return ApiError(503, str(error))
    if sizes := re.match(
        r"context: \d+ tokens and ((?:about )?\d+) more do not fit in (\d+)", str(error)
    ):
        message = f"prompt is too long: {sizes[1]} tokens > {sizes[2]} maximum"
        return ApiError(400, message, code="context_length_exceeded")
    if long := re.match(r"(embed|rerank): (.* the context is \d+);", str(error)):
        return ApiError(400, long[2], code="context_length_exceeded")
    # A client has no need to know where the server keeps its files.
    return ApiError(400, re.sub(_TEMPLATE_PATH, "", str(error), count=1))
