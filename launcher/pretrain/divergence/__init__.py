"""Noticing that training has gone wrong, and going back."""
