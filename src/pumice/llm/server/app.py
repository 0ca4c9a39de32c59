"""The routes."""

import time
from collections.abc import Sequence

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pumice.llm.server.backend import Backend
from pumice.llm.server.completing import Endpoint, Service
from pumice.llm.server.errors import ApiError
from pumice.llm.server.frontend import Frontend
from pumice.llm.server.guards import Guard
from pumice.llm.server.metrics import Metrics
from pumice.llm.server.protocol import ChatBody, CompletionBody
from pumice.llm.server.responses import ChatWriter, CompletionWriter


def application(
    name: str, frontend: Frontend, backend: Backend, api_key: str | None, origins: Sequence[str]
) -> Starlette:
    service = Service(name, frontend, backend, Metrics(backend))
    middleware = [Middleware(Guard, api_key, origins)]
    if origins:
        middleware.insert(
            0, Middleware(CORSMiddleware, origins, allow_methods=["GET", "POST"], allow_headers=["*"])
        )
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), _report)
    app = Starlette(routes=_routes(service), middleware=middleware, exception_handlers=handlers)
    app.state.service = service
    return app


def _routes(service: Service) -> list[Route]:
    about = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "pumice"}
    about["max_model_len"] = service.frontend.context

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [about]})

    async def model(request: Request) -> Response:
        service.check_model(request.path_params["name"])
        return JSONResponse(about)

    async def health(_: Request) -> Response:
        if service.backend.recover() is not None:
            raise ApiError(503, "the device failed, and the model is being loaded again")
        return JSONResponse({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/completions", Endpoint(service, CompletionBody, CompletionWriter), methods=["POST"]),
        Route("/v1/chat/completions", Endpoint(service, ChatBody, ChatWriter), methods=["POST"]),
        Route("/health", health),
        Route("/metrics", metrics),
    ]


async def _report(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = ApiError(error.status_code, error.detail).response()
        response.headers.update(error.headers or {})
        return response
    return (error if isinstance(error, ApiError) else ApiError(500, "the server failed")).response()
