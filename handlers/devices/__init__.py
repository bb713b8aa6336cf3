"""Where torch computes: the choice of a device, the CPU's threads, and memory for bands."""
