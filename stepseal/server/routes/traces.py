"""`POST /v1/traces` and `/v1/logs`: OTLP/HTTP."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool

from stepseal.access.guard import Guard
from stepseal.core.errors import StepsealError
from stepseal.producers.otlp import wire
from stepseal.server.admission import Guarded, GuardedRoute, guarded_router, read_body
from stepseal.server.responses import STATUS, error_headers


def status_of(error: StepsealError) -> int:
    """An exporter drops its spans on a 500, and keeps them on a 503."""
    return getattr(error, "status", None) or STATUS.get(error.code, 503)


class _OtlpRoute(GuardedRoute):
    """Exporters expect every refusal in OTLP's own form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answered(request: Request) -> Response:
            try:
                return await handle(request)
            except StepsealError as error:
                reply = wire.refusal(status_of(error), f"{error.code}: {error}", request.headers.get("content-type"))
                return Response(reply.body, reply.status, reply.headers | error_headers(error))

        return answered


router = guarded_router("Record", _OtlpRoute)

_CONTENT = {"application/json": {"schema": {"type": "object"}}, "application/x-protobuf": {}}
_ANSWER = {"description": "As the OTLP specification says.", "content": _CONTENT, "model": None}


_ROUTE: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: _ANSWER, "4XX": _ANSWER, "5XX": _ANSWER},
    "openapi_extra": {"requestBody": {"required": True, "content": _CONTENT}},
}


@router.post("/traces", **_ROUTE)
async def export_traces(request: Request, guard: Guarded) -> Response:
    """Success means that the spans are on the server's disk. They become steps when their trace is whole."""
    return await _export(request, guard, wire.TRACES)


@router.post("/logs", **_ROUTE)
async def export_logs(request: Request, guard: Guarded) -> Response:
    """Takes the messages that an instrumentation sends as GenAI log records. Other logs are not kept."""
    return await _export(request, guard, wire.LOGS)


async def _export(request: Request, guard: Guard, signal: wire.Signal) -> Response:
    await run_in_threadpool(guard.admit, "ingest")
    return await run_in_threadpool(_receive, request, guard, signal, await read_body(request, wire.MAX_BODY_BYTES))


def _receive(request: Request, guard: Guard, signal: wire.Signal, body: bytes) -> Response:
    content_type = request.headers.get("content-type")
    spans, rejected = wire.decode_request(body, content_type, request.headers.get("content-encoding"), signal)
    reply = wire.success(rejected + request.app.state.intake.add(guard, spans), content_type, signal)
    return Response(reply.body, reply.status, reply.headers)
