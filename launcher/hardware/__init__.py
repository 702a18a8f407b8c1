"""What the machine has: GPUs, cores and network."""
