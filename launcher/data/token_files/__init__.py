"""Files that hold token ids already. They are read where they lie, and never copied into the cache."""
