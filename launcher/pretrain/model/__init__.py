"""Building a model, loading its weights, and the kernels that run it."""
