"""Computes kernels layer by layer in torch, on any device. It is the reference for the others."""
