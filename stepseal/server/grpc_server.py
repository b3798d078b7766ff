"""OTLP over gRPC, under the same rules as `POST /v1/traces` and `/v1/logs`."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from starlette.datastructures import State

from stepseal.core.errors import ConfigurationError, LogUnavailable, StepsealError
from stepseal.installation import needing_extra
from stepseal.producers.otlp import wire
from stepseal.server.admission import admit
from stepseal.server.routes.traces import status_of

with needing_extra("grpc", "--grpc-port"):
    import grpc

_THREADS = 8
_GRACE_S = 5
_MESSAGE_S = 60
# Exporters retry UNAVAILABLE, and give up on the others.
_CODES = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 429: "UNAVAILABLE", 503: "UNAVAILABLE"}
_OPTIONS = [
    ("grpc.max_receive_message_length", wire.MAX_BODY_BYTES),
    ("grpc.so_reuseport", 0),  # Or a second server would share the port in silence.
    ("grpc.max_connection_idle_ms", 300_000),
]


@contextmanager
def serving_grpc(
    state: State, host: str, port: int, tls_cert: Path | None = None, tls_key: Path | None = None
) -> Iterator[int]:
    """Gives the port. `state` is that of the HTTP app, whose ledger, staging and rate limit it shares."""
    server = grpc.server(ThreadPoolExecutor(_THREADS, "grpc"), options=_OPTIONS)
    for signal in (wire.TRACES, wire.LOGS):
        # Declared as a stream, so that a stranger is turned away before the message is read.
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Export": grpc.stream_unary_rpc_method_handler(partial(_export, state, signal))
        }
        service = f"opentelemetry.proto.collector.{signal.service}"
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        if tls_cert:
            pair = (tls_key or tls_cert).read_bytes(), tls_cert.read_bytes()
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise ConfigurationError(f"can't listen on {address}; try another --grpc-port") from None
    server.start()
    try:
        yield port
    finally:
        server.stop(_GRACE_S).wait()


def _export(state: State, signal: wire.Signal, messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
    headers = {name: str(value) for name, value in context.invocation_metadata()}
    try:
        if not hasattr(state, "intake"):
            raise LogUnavailable("the server is starting")
        (guard := admit(state, headers)).admit("ingest")
        spans, rejected = wire.decode_request(_message(messages, context), wire.PROTOBUF, None, signal)
        return wire.success(rejected + state.intake.add(guard, spans), wire.PROTOBUF, signal).body
    except StepsealError as error:
        context.abort(
            grpc.StatusCode[_CODES.get(status_of(error), "INVALID_ARGUMENT")], f"{error.code}: {error}"[:1000]
        )


def _message(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
    """A call need have no deadline, and a few that never send would hold every thread."""
    (timer := threading.Timer(_MESSAGE_S, context.cancel)).start()
    try:
        return next(messages, b"")
    finally:
        timer.cancel()
