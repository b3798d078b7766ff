"""One HTTP exchange with a model, as steps. It does no I/O of its own, and stores no credential."""

import base64
import re
from contextlib import suppress
from hashlib import sha256
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import jiter

from stepseal.core.errors import InvalidInput
from stepseal.core.step import MAX_STEP_BYTES
from stepseal.core.values import dumps, jsonable
from stepseal.producers.recorder.calls import LIVE, MODEL_CALL, Call
from stepseal.producers.recorder.decorator import recorded_names
from stepseal.producers.recorder.replies import Reply, read_reply, reported_results
from stepseal.producers.recorder.requested import Request
from stepseal.producers.recorder.results import encode_exception
from stepseal.producers.recorder.session import Writer

REDACTED = "[redacted]"
_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|sig|credential|passw", re.IGNORECASE)
_KEPT_HEADERS = ("content-type", "location", "request-id", "x-request-id", "x-should-retry")
_LAST_EVENT = re.compile(rb"(^|\n)(data: ?\[DONE\]|data: ?\{\s*\"type\": ?\"message_stop\"\s*\})\r?\n")
_MIN_SECRET_CHARS = 6


class Exchange:
    """Making one logs the request. `request` is of httpx or httpx2, with its body read."""

    def __init__(self, session: Writer, request: Any) -> None:
        self._secrets = _secrets(request)
        self._head: dict[str, Any] | None = None
        self._body = bytearray()
        self._logged = False
        body = _request_body(request)
        model = body.get("model") if isinstance(body, dict) else None
        self._model = model[:256] if isinstance(model, str) else None
        self._log_reported_results(session, body)
        self.call = Call(
            session,
            MODEL_CALL,
            f"{request.method} {request.url.path}",
            self._model or request.url.path[:256],
            input={"method": request.method, "path": _clean(request.url.raw_path.decode()), "body": body},
            metadata={"host": request.url.host},
        )

    def begin(self, status: int, headers: Any) -> None:
        kept = {name: headers[name] for name in _KEPT_HEADERS if name in headers}
        if "location" in kept:
            kept["location"] = _clean(kept["location"])
        self._head = {"status": status, "headers": kept}

    @property
    def is_stream(self) -> bool:
        return self._head is not None and "text/event-stream" in self._head["headers"].get("content-type", "")

    def receive(self, chunk: bytes) -> None:
        """Logs at a stream's last event, so that the tool calls are known before the agent can act on them."""
        if len(self._body) <= MAX_STEP_BYTES:
            self._body += chunk
        if self.is_stream and _LAST_EVENT.search(self._body[-64:]):
            self._body += b"" if self._body.endswith((b"\n\n", b"\r\n\r\n")) else b"\n"
            self.end()

    def end(self, error: BaseException | None = None) -> None:
        """Log the reply, or as much of it as came. Only the first call counts."""
        if self._logged:
            return
        self._logged = True
        output = self._output()
        if error:
            record = jiter.from_json(self._scrub(dumps(encode_exception(error))))
            self.call.fail(error, record, output=output)
        elif len(self._body) > MAX_STEP_BYTES or output is None:
            self.call.finish(None, {"unrecorded": "the reply is over 16 MiB"})
        else:
            self._log_reply(read_reply(output.get("json"), output.get("text") if self.is_stream else None), output)

    def replay(self) -> tuple[int, dict[str, str], bytes, Exception | None]:
        """The recorded status, headers and body, and the exception that cut it short, if one did."""
        answer, error = self.call.answer, self.call.recorded_error()
        assert answer
        output = answer.result.output if answer.result else None
        if answer.replacement is not LIVE:
            is_text = isinstance(answer.replacement, str)
            kind = "text/event-stream" if is_text else "application/json"
            body = {"text" if is_text else "json": jsonable(answer.replacement)}
            output = None if error else {"status": 200, "headers": {"content-type": kind}, **body}
        if error and output is None:
            self.end(error)
            raise error
        try:
            assert isinstance(output, dict)
            if "json" in output:
                content = dumps(output["json"])
            else:
                content = output["text"].encode() if "text" in output else base64.b64decode(output["base64"])
            # The client need not wait before a retry whose answer is already here.
            return int(output["status"]), {**output["headers"], "retry-after-ms": "1"}, content, error
        except (AssertionError, LookupError, TypeError, ValueError, AttributeError):
            self.call.diverge("its recorded reply is malformed")

    def _output(self) -> dict[str, Any] | None:
        if self._head is None:
            return None
        body = bytes(self._body)
        if self._head["status"] >= 400:  # A refusal may quote the key.
            body = self._scrub(body)
        with suppress(ValueError):
            return self._head | {"json": _json(body)}
        with suppress(UnicodeDecodeError):
            return self._head | {"text": body.decode()}
        return self._head | {"base64": base64.b64encode(body).decode()}

    def _log_reply(self, reply: Reply, output: dict[str, Any]) -> None:
        call, session = self.call, self.call.session
        failed = output["status"] >= 400
        error = ": ".join(filter(None, (f"HTTP {output['status']}" if failed else None, reply.error))) or None
        provenance = (session.defaults.get("provenance") or {}) | {"model_id": reply.model or self._model}
        blocks = {"reasoning_blocks": reply.blocks} if reply.blocks else {}
        call.finish(reply.text or error, blocks, reply.metrics, output=output, error=error, provenance=provenance)
        with suppress(InvalidInput):  # What a step can't hold is still in the reply above.
            if reply.thinking:
                call.log("reasoning", reply.thinking, {"recorder": "http", "thinking": True}, provenance=provenance)
            waiting: dict[Any, Request] = {}
            for draft in reply.tools:
                key = draft.get("tool_call_id") or object()
                if draft["step_type"] == "tool_call":
                    waiting[key] = Request(draft.get("name", ""), draft.get("tool_call_id"), draft["input"])
                elif ran := waiting.pop(key, None):  # The provider ran it.
                    draft["name"] = draft["metadata"]["tool"] = ran.name
                draft["metadata"]["recorder"] = "http"
                draft.pop("provenance", None)
                call.log(provenance=provenance, **draft)
            for request in waiting.values():
                call.requests.add(session.session_id, request)

    @staticmethod
    def _log_reported_results(session: Writer, body: Any) -> None:
        """For a tool that is not `@recorded`, what the agent tells the model is the only word on its result.

        A recorded tool that is still waiting never ran, whatever the agent says, and stays unanswered.
        """
        for call_id, draft in reported_results(body).items():
            request = session.requests.take(session.session_id, lambda each: each.tool_call_id == call_id)  # noqa: B023
            if request and request.name not in recorded_names:
                draft["name"] = request.name
                draft["metadata"] = {"recorder": "http", "tool": request.name, "reported": True}
                session.write(**draft)

    def _scrub(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret.encode(), REDACTED.encode())
        return data


def _json(data: bytes) -> Any:
    return jiter.from_json(data, allow_inf_nan=False)


def _secrets(request: Any) -> list[str]:
    """Word by word, so that a key is found without its "Bearer", or with a stray line break."""
    pairs = [*request.headers.multi_items(), *request.url.params.multi_items(), ("password", request.url.password)]
    words = (word for name, value in pairs if _SECRET_NAME.search(name) for word in re.split(r'[\s";,\\]+', value))
    return sorted({word for word in words if len(word) >= _MIN_SECRET_CHARS and word != "Bearer"}, key=len)[::-1]


def _clean(url: str) -> str:
    parts = urlsplit(url)
    query = [(name, REDACTED if _SECRET_NAME.search(name) else value) for name, value in parse_qsl(parts.query, True)]
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=urlencode(query, safe="[]")).geturl()


def _request_body(request: Any) -> Any:
    """JSON as data. Anything else, such as an upload, as its size and hash."""
    content = request.content
    if not content:
        return None
    try:
        body = _json(content)
    except ValueError:
        if boundary := request.headers.get("content-type", "").partition("boundary=")[2]:
            content = content.replace(boundary.encode(), b"")  # It is random.
        return {"bytes": len(content), "sha256": sha256(content).hexdigest()}
    # The headers that a provider is to send on to a remote tool travel in the body.
    for name in ("tools", "mcp_servers") if isinstance(body, dict) else ():
        for tool in body[name] if isinstance(body.get(name), list) else ():
            if isinstance(tool, dict):
                tool |= dict.fromkeys(tool.keys() & {"headers", "authorization", "authorization_token"}, REDACTED)
    return body
