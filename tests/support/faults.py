"""File operations that fail, and files that are damaged."""

import contextlib
import errno
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.listdir", "os.scandir", "os.utime"}
_watchers = []


def _on_event(event, arguments):
    if _watchers and event in EVENTS and isinstance(arguments[0], str | Path):
        path = os.fspath(arguments[0])
        if os.sep in path or os.path.exists(path):  # rmtree's bare names are not the working directory's.
            _watchers[-1](event, os.path.abspath(path))


sys.addaudithook(_on_event)


@contextlib.contextmanager
def failing(fails, number=errno.EIO):
    """Yields the operations under the test's folder so far. `fails(count, event, path)` says whether one is to fail."""
    seen, folder, fsync = [], os.getcwd(), os.fsync

    def watch(event, path):
        if path.startswith(folder):
            seen.append((event, path))
            if fails(len(seen), event, path):
                raise OSError(number, os.strerror(number), path)

    def watched_fsync(descriptor):
        watch("fsync", os.readlink(f"/proc/self/fd/{descriptor}"))
        fsync(descriptor)

    _watchers.append(watch)
    try:
        with patch("os.fsync", watched_fsync):
            yield seen
    finally:
        _watchers.pop()


@contextlib.contextmanager
def files_limited_to(size):
    """The kernel then cuts a write short, and fails the next, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def flip_bit(path, at=None, bit=0):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1 << bit
    Path(path).write_bytes(content)


def require(has_it, what):
    if not has_it:
        if os.environ.get("CI"):
            pytest.fail(f"this needs {what}")
        pytest.skip(f"this needs {what}")


@contextlib.contextmanager
def mounted(folder, *command):
    """`command` mounts something on `folder`, which is its last argument."""
    require(os.geteuid() == 0 and shutil.which(command[0]), f"root and {command[0]}")
    Path(folder).mkdir(parents=True, exist_ok=True)
    done = subprocess.run([*command, folder], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"{command[0]} cannot mount here: {done.stderr.strip()}")
    try:
        yield Path(folder).absolute()
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def small_disk(folder, size):
    return mounted(folder, "mount", "-t", "tmpfs", "-o", f"size={size}", "none")


def client_of(server, folder):
    """A view of `server` that, like an NFS client, remembers sizes, times and missing names for 60 s."""
    Path(server).mkdir(exist_ok=True)
    return mounted(folder, "bindfs", "-o", "attr_timeout=60,entry_timeout=60,negative_timeout=60", str(server))


def fill(folder):
    with contextlib.suppress(OSError), open(Path(folder, "filler"), "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


CLOCK_SHIM = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
    static int (*real)(clockid_t, struct timespec *);
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, now), offset = 0;
    FILE *file = clock == CLOCK_REALTIME ? fopen(getenv("CLOCK_OFFSET_FILE"), "r") : NULL;
    if (file) {
        if (fscanf(file, "%d", &offset) == 1) now->tv_sec += offset;
        fclose(file);
    }
    return result;
}
"""


def on_another_host(offset_file):
    """A command's prefix: it sees none of our processes, and its clock is off by the seconds in `offset_file`."""
    require(os.geteuid() == 0 and shutil.which("cc"), "root and a C compiler")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", "clock.so", "-"], input=CLOCK_SHIM, text=True, check=True)
    variables = [f"LD_PRELOAD={os.path.abspath('clock.so')}", f"CLOCK_OFFSET_FILE={os.path.abspath(offset_file)}"]
    return ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "env", *variables]
