"""The HTTP front end of both engines: routes, token, TLS, limits, queues, logs and metrics."""
