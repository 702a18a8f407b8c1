"""What a job will need, from its config alone: memory, fit, cost and learning rate."""
