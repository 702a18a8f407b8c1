"""Sending a run's metrics to W&B and MLflow.

metrics.jsonl stays the record. A process of its own follows it, so nothing that a tracker does can reach the training.
"""
