"""With this folder on PYTHONPATH, a real torchrun starts and ends at half the cost.

Most of its time goes to importing torch, of which it needs only the store, and to taking torch down again.
"""

import atexit
import gc
import sys
import types
import weakref

gc.set_threshold(200_000)
atexit.register(gc.freeze)

if sys.orig_argv[1:] and sys.orig_argv[1].endswith("/torchrun"):
    # The shapes of every operator, for tensors with no data. Whatever does use it fails on the empty module.
    sys.modules["torch._meta_registrations"] = types.ModuleType("torch._meta_registrations")
    # Python would otherwise call torch's finalizers at exit, which unregister its operators one by one.
    weakref.finalize._registered_with_atexit = True
