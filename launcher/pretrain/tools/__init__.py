"""What `export`, `generate` and `eval` run in a subprocess."""
