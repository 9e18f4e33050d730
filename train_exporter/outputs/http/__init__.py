"""The small HTTP server behind the endpoint."""
