"""Around torchrun on each node: output, signals, hangs, orphans, restarts, diagnosis."""
