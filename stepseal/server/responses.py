"""Results and errors as HTTP responses."""

import logging
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from stepseal.core.errors import StepsealError
from stepseal.core.values import jsonable
from stepseal.server.limits import RateLimited

logger = logging.getLogger(__name__)

STATUS = {
    "invalid_input": 400,
    "query_limit": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "consent_required": 403,
    "not_found": 404,
    "already_decided": 409,
    "held": 409,
    "integrity": 409,
    "too_large": 413,
    "rate_limited": 429,
    "log_unavailable": 503,
}
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

_encode = msgspec.json.Encoder(enc_hook=jsonable).encode


def respond(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Integers of any size are written exactly. Bytes are JSON already."""
    body = value if isinstance(value, bytes) else _encode(value)
    return Response(body, status, HEADERS | (headers or {}), "application/json")


def error_response(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, RequestValidationError):
        status, code = 400, "invalid_input"
        message = "; ".join(map(_problem, error.errors()[:5]))
    elif isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
        code = "not_found" if status == 404 else "invalid_input"
        if status in (404, 405):
            message = f"there is no route {request.method} {request.scope['path']:.200}; /openapi.json lists them"
    elif not isinstance(error, StepsealError):  # Starlette raises it again, and uvicorn logs it.
        status, code, message = 500, "internal", "the server failed unexpectedly; its log says why"
        headers = {"Connection": "close"}  # Uvicorn closes it.
    else:
        status, code, message = STATUS.get(error.code, 500), error.code, str(error)
        headers = error_headers(error)
        if status >= 500 or code == "integrity":
            logger.error("%s", error)
    return respond({"code": code, "message": jsonable(message)}, status, headers)


def _problem(found: dict[str, Any]) -> str:
    if found["type"] == "json_invalid":
        return f"the body is not JSON, from character {found['loc'][-1] + 1}"
    return f"{'.'.join(map(str, found['loc'])):.80}: {found['msg']}"


def error_headers(error: StepsealError) -> dict[str, str]:
    if isinstance(error, RateLimited):
        return {"Retry-After": str(error.retry_after_s)}
    by_code = {"unauthenticated": {"WWW-Authenticate": "Bearer"}, "log_unavailable": {"Retry-After": "1"}}
    return by_code.get(error.code, {})
