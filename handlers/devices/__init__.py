"""Where torch computes: the device, its threads, its memory and the kernels that it launches."""
