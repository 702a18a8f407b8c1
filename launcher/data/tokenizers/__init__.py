"""From examples to tokens."""
