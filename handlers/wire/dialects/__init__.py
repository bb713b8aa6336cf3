"""The tensor dialects. Each reads a `TensorRequest`, and writes the reply in the same dialect."""
