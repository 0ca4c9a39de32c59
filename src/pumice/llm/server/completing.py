"""The two endpoints that generate, from a request's first byte to its reply's last."""

import asyncio
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import PurePath

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pumice.errors import InputError
from pumice.llm.server.backend import Backend
from pumice.llm.server.errors import ApiError
from pumice.llm.server.frontend import Frontend
from pumice.llm.server.guards import read_body
from pumice.llm.server.job import CLIENT_GONE, Job
from pumice.llm.server.metrics import Metrics
from pumice.llm.server.protocol import Body
from pumice.llm.server.responses import Json, Writer

_BODY_BYTES, _BODY_BYTES_PER_TOKEN = 2 << 20, 32
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass(frozen=True)
class Service:
    name: str
    frontend: Frontend
    backend: Backend
    metrics: Metrics

    def check_model(self, wanted: str) -> None:
        """The last part of a path or a hub name will do, with or without its suffix."""
        if wanted not in (self.name, PurePath(self.name).name, PurePath(self.name).stem):
            raise ApiError(404, f"this server has only the model {self.name}", "model", "model_not_found")


@dataclass(frozen=True)
class Endpoint:
    """Plain ASGI, since it must watch for the client's leaving while it waits and while it writes."""

    service: Service
    body_type: type[Body]
    writer_type: type[Writer]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            status = await self._serve(Request(scope, receive), send)
        except ClientDisconnect:
            status = CLIENT_GONE
        except (ApiError, InputError) as error:
            refusal = error if isinstance(error, ApiError) else ApiError(400, str(error))
            status = refusal.status
            await refusal.response()(scope, receive, send)
        self.service.metrics.requests.labels(status).inc()

    async def _serve(self, request: Request, send: Send) -> int:
        service, frontend = self.service, self.service.frontend
        body = self.body_type.parse(
            await read_body(request, _BODY_BYTES + _BODY_BYTES_PER_TOKEN * frontend.context)
        )
        service.check_model(body.model)
        with closing(Job(service.backend, service.metrics, body.choices)) as job:
            watcher = asyncio.ensure_future(_close_on_disconnect(request.receive, job))
            try:
                tasks = await run_in_threadpool(frontend.tasks, body)
                job.start(await service.backend.ready(), tasks)
                writer = self.writer_type(body, service.name, job, frontend.bytes_of)
                if body.stream:
                    return await _stream(job, writer, send)
                reply = writer.whole([x async for deltas in job.deltas() for x in deltas])
            finally:
                watcher.cancel()
        await Response(to_json(reply), media_type="application/json")(request.scope, request.receive, send)
        return 200


async def _close_on_disconnect(receive: Receive, job: Job) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.close()


async def _stream(job: Job, writer: Writer, send: Send) -> int:
    """Server-sent events. The status has gone out by the time of an error, which is then the last event."""

    async def write(chunks: Iterable[Json], end: bytes | None = None) -> None:
        events = b"".join(b"data: %s\n\n" % to_json(x, ensure_ascii=True) for x in chunks)
        await send({"type": "http.response.body", "body": events + (end or b""), "more_body": end is None})

    await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
    await write(writer.first_chunks())
    try:
        async for deltas in job.deltas():
            await write(map(writer.chunk, deltas))
    except ApiError as error:
        await write([error.body()], end=b"")
        return error.status
    await write(writer.last_chunks(), end=b"data: [DONE]\n\n")
    return 200
