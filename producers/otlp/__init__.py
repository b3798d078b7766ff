"""OpenTelemetry traces as steps: `wire` speaks OTLP/HTTP, `staging` holds spans, `mapping` is pure.

A route is thin. It reads at most `wire.MAX_BODY_BYTES + 1` bytes, and calls this off the event loop:

    staging = Staging(folder / "otlp.sqlite")

    def post_traces(body, headers, writer):
        content_type, encoding = headers.get("content-type"), headers.get("content-encoding")
        reply = wire.receive(staging, body, content_type, encoding, writer)
        return Response(reply.body, reply.status, reply.headers)

    def write(writer, steps):  # Must be durable when it returns. If it raises, the steps come again.
        ledger.log_steps(steps)
        ledger.flush()

    staging.release(write)  # About once a second, and after a request for the lowest delay.

`wire.refusal(401, "…", content_type)` gives any other refusal the body that exporters expect.
"""
