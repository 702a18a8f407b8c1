"""From files to rows of tokens. Uses numpy, never torch."""
