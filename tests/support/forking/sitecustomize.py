"""With this folder on PYTHONPATH, Python has the fork server run the scripts that are slow to start, and stands by."""

import json
import os
import socket
import sys

SLOW_SCRIPTS = ("/torchrun", "/pretrain/__main__.py", "/link_test.py", "trainer_script.py")

words = [word for word in sys.orig_argv[1:] if word != "-u"]
if words and words[0].endswith(SLOW_SCRIPTS):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ["FORK_SERVER"])
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps({"argv": words, "cwd": os.getcwd(), "env": dict(os.environ)}).encode() + b"\n")
        status = server.recv(1)
    os._exit(status[0] if status else 1)
