"""From settings to a checked plan: the job, the machines and the torchrun command."""
