"""The target `triton`: kernels for a CUDA GPU, generated from the graph."""
