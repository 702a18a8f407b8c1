"""fmlaunch: launch, supervise and resume language-model training. `launcher.api` is its Python interface."""

import logging

__version__ = "0.2.0"

# Without a handler, Python would print our warnings at a program that only uses the API.
logging.getLogger(__name__).addHandler(logging.NullHandler())
