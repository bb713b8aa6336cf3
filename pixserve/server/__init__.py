"""Starts, watches and stops a TorchServe of our own."""
