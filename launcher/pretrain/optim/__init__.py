"""The optimizer, the learning-rate schedule and the loss scaler."""
