"""From records' tokens to the rows of each step."""
