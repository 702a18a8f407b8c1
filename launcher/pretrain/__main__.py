"""The script that torchrun starts. With a tool's name and a JSON request, it runs that tool instead."""

import sys

if __name__ == "__main__":
    if not __package__:
        del sys.path[0]  # This folder's modules must not shadow libraries of the same names.

    from launcher.pretrain.entry import main

    sys.exit(main(sys.argv[1:]))
