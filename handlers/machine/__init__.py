"""What this machine offers a worker: cores, memory, a device and a cache."""
