"""From settings and topology to a torchrun command."""
