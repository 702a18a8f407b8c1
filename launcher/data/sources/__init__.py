"""From a source's files to its examples."""
