"""What can be known before a launch: checks, memory fit, learning rate."""
