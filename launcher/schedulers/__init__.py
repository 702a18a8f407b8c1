"""One file a scheduler: render, submit, state, cancel."""
