"""Turns a network into kernels that know no device: trace, graph, passes, fusion.

program.py runs those steps. See docs/internals/compiler.md.
"""
