"""Decodes, resamples and encodes pictures, and turns them into tensors."""
