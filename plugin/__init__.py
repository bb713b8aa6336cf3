"""The TorchServe plugin: its Java source and the jar built from it."""
