"""The tensor dialects. Each reads a body into a `Call`, which answers in the same dialect."""
