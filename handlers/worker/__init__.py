"""The `Worker`, which answers requests with one model and knows no server."""
