"""What starts a job's nodes. `base` has the interface, and `registry` the list."""
