"""What computes a program's kernels: torch on any device, and our own C on a CPU."""
