"""The adapter between TorchServe and the `Worker`. Only this package imports `ts`."""
