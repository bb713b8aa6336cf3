"""Runs a model file on named arrays: ONNX, OpenVINO IR, TFLite, a SavedModel, or a torch module."""
