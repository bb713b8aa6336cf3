"""Our own CPU kernels, which users know as the runtime `native`. See docs/internals/kernels.md."""
