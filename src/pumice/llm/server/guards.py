"""What a request must pass before its body is looked at."""

import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from pumice.llm.server.errors import ApiError


class Guard:
    """Middleware for the API key and for the origin."""

    def __init__(self, app: ASGIApp, api_key: str | None, origins: Collection[str]) -> None:
        self._app, self._api_key, self._origins = app, api_key, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (self._app if refusal is None else refusal.response())(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        # A page can send a simple POST without asking first, so leaving out CORS's headers is not enough.
        if "origin" in headers and not {"*", headers["origin"]}.intersection(self._origins):
            return ApiError(403, "calls from web pages need --allow-origin", code="origin_not_allowed")
        if (
            self._api_key is None
            or scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")) == "/health"
        ):
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(
            key.strip().encode("latin-1"), self._api_key.encode()
        ):
            return None
        return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


async def read_body(request: Request, most: int) -> bytes:
    """It stops reading as soon as the body is known to have more than `most` bytes."""
    body, declared = bytearray(), request.headers.get("content-length", "")
    if not (declared.isdecimal() and int(declared) > most):
        async for piece in request.stream():
            body += piece
            if len(body) > most:
                break
        else:
            return bytes(body)
    raise ApiError(413, f"the body has more than {most} bytes", code="request_too_large")
