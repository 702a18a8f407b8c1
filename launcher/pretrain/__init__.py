"""The bundled entry point. It is the only package that imports torch, and always runs in a process of its own.

Read build.py, which makes the parts from a TrainJob, and then trainer.py, which runs them.
"""
