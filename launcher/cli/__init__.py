"""The commands: their options, and how their results are shown. The work is done in `launcher.api`."""
