"""One package for each optional dependency: mcp, nats, otel, postgres and redis."""
