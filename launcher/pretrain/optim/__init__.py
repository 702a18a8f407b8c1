"""The optimizer, the learning-rate schedule, clipping and the loss scaler.

Another optimizer is a file beside adamw.py with the same public methods, chosen in `build.build_optimizer`.
"""
