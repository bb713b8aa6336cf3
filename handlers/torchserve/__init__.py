"""The adapter between TorchServe and the pipeline."""
