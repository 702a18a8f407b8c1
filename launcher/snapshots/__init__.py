"""Freezing the user's code at a launch, and telling what changed between attempts."""
