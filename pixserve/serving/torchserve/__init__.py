"""The default engine, in which TorchServe's Java process starts and restarts the workers."""
