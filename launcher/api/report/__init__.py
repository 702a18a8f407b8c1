"""One HTML page about some runs, which needs neither a network nor scripts."""
