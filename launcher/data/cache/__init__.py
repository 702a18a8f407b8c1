"""The token cache: shards of tokens, and the index of each source's rows."""
