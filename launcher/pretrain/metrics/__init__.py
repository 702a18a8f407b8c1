"""What a run measures and logs about itself."""
