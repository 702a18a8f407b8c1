"""Imports are most of a launch. This process makes them once, and forks for each torchrun, rank and tool.

What it forks is no descendant of fmlaunch, gets no signal, and stays in this machine's namespaces. So it serves the
tests of commands and recipes; those of the supervisor, of Slurm and of SSH start everything for real.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path

import psutil

PRELOADED = [
    "torch.distributed.run",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.utils.tensorboard",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.generation.utils",
    "transformers.trainer",
    "launcher.pretrain.entry",
    "launcher.pretrain.build",
    "launcher.pretrain.tools.main",
    "chardet",
]
CLIENT_FOLDER = Path(__file__).with_name("forking")
LEAN_FOLDER = Path(__file__).with_name("lean")
# Between two collections. With Python's 700, collecting is a fifth of an import.
YOUNG_OBJECTS = 200_000


@contextlib.contextmanager
def running():
    """Gives the path of its socket at once. Clients wait there until the imports are done."""
    folder = tempfile.mkdtemp(prefix="fork-")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen(64)
        command = [sys.executable, "-u", __file__, str(listener.fileno())]
        env = os.environ | {"TRANSFORMERS_VERBOSITY": "error", "CUDA_VISIBLE_DEVICES": ""}
        server = subprocess.Popen(command, env=env, pass_fds=[listener.fileno()])
    try:
        yield f"{folder}/socket"
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder)


def serve(listener):
    from launcher.process import die_with_parent

    die_with_parent()
    # A run of tests that never asks pays nothing.
    client, _ = listener.accept()
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False  # Each fork would unregister all of torch's operators as it ends.
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while os.fork():
        client.close()
        client, _ = listener.accept()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    listener.close()
    run_script(client)


def run_script(client):
    for number, descriptor in enumerate(socket.recv_fds(client, 1, 3)[1]):
        os.dup2(descriptor, number)
    request = json.loads(client.makefile().readline())
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    threading.Thread(target=end_with, args=[client], daemon=True).start()

    real_exit, own_pid = os._exit, os.getpid()

    def leave(status):
        if os.getpid() == own_pid:
            client.sendall(bytes([status]))
        real_exit(status)

    os._exit = leave  # The trainer ends that way.
    status = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else int(end.code is not None)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    atexit._run_exitfuncs()
    leave(status)


def end_with(client):
    """When the process that stands in for this one is killed, so are this one and its children."""
    with contextlib.suppress(OSError):
        client.recv(1)
    for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
