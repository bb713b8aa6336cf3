"""A running server: one gateway in front of an engine, which is TorchServe or Ray."""
