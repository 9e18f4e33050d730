"""Spans and metrics over OTLP. Only `sdk` imports OpenTelemetry, and only a sending thread imports that."""
