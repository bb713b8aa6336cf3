"""The adapter between TorchServe and the `Worker`. In `handlers`, only it imports `ts`."""
