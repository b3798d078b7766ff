"""OpenTelemetry traces as steps: `wire` speaks OTLP/HTTP, `staging` holds spans, `mapping` is pure."""
