"""From a conversation to examples in which each answer has the context that it has at inference."""
