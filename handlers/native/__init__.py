"""Our own CPU kernels, and the rewrite that puts them into a graph.

See docs/internals/kernels.md.
"""
