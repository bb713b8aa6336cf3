"""Turns an ONNX or TFLite file into a torch module, which gets kernels, bands and GPUs."""
