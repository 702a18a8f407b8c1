"""What `export`, `generate`, `chat` and `eval` run in a subprocess."""
