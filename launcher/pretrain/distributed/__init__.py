"""The process groups, and how a model is spread over them."""
