"""Test hosts in network namespaces of their own."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.files import write
from tests.support.processes import wait_for

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
ENTER = """
hostname "$1" && mount --bind "$2" /etc/hosts && mount --bind "$3" /etc/nsswitch.conf || exit
mount -t tmpfs none /run && mkdir /run/sshd || exit
shift 3
exec "$@"
"""


def find(program):
    return shutil.which(program, path=PATH)


class Bed:
    programs = ()
    folder: Path

    def __init__(self):
        self.namespaces, self.daemons, self.variables = [], [], {}

    @classmethod
    @contextlib.contextmanager
    def running(cls):
        missing = [program for program in ("ip", "unshare", *cls.programs) if not find(program)]
        reason = "root" if os.geteuid() else ", ".join(missing)
        if not reason and subprocess.run([find("unshare"), "--net", "--mount", "true"], capture_output=True).returncode:
            reason = "the right to make namespaces"
        if reason:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{cls.__name__} needs {reason}")
        bed = cls()
        try:
            bed.up()
            yield bed
        finally:
            bed.down()

    def add_namespace(self, name):
        name = f"fm{os.getpid()}-{name}"
        subprocess.run([find("ip"), "netns", "add", name], check=True)
        self.namespaces.append(name)
        self.ip(name, "link", "set", "lo", "up")
        return name

    def ip(self, namespace, *words):
        subprocess.run([find("ip"), "-n", namespace, *words], check=True)

    def wrap(self, program, namespace):
        # A host is inside already, and has a /run of its own.
        path, real = f"/run/netns/{namespace}", find(program)
        script = f'#!/bin/sh\n[ -e {path} ] && exec nsenter --net={path} {real} "$@"\nexec {real} "$@"\n'
        write(self.folder / "bin" / program, script).chmod(0o755)

    def start(self, host, namespace, names, program, *args):
        """Runs a daemon as `host`, which can resolve only `names`."""
        entries = "".join(f"{address} {name}\n" for name, address in {"localhost": "127.0.0.1", **names}.items())
        files = (
            write(self.folder / f"hosts.{host}", entries),
            write(self.folder / "nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n"),
        )
        # Not `ip netns exec`, which hides the control groups that slurmd looks for.
        inside = ["nsenter", f"--net=/run/netns/{namespace}", "unshare", "--uts", "--mount", "sh", "-c", ENTER]
        inside += ["sh", host, *files]
        with (self.folder / f"{host}.log").open("ab") as log:
            env = {"PATH": PATH} | {name: value for name, value in self.variables.items() if name != "PATH"}
            self.daemons.append(subprocess.Popen([*inside, find(program), *args], stdout=log, stderr=log, env=env))

    def down(self):
        for namespace in self.namespaces:
            for pid in subprocess.check_output([find("ip"), "netns", "pids", namespace]).split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            subprocess.run([find("ip"), "netns", "delete", namespace], check=True)
        for daemon in self.daemons:
            daemon.wait()


class SshBed(Bed):
    """Two hosts on a bridge. Each resolves its own name to 127.0.1.1, as Debian does, and no other name at all."""

    programs = ("sshd", "ssh", "ssh-keygen")
    HOSTS = ("h1", "h2")

    def up(self):
        folder = self.folder = Path(tempfile.mkdtemp(prefix="ssh-"))
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        server = (
            f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nStrictModes no\nUsePAM no\nPidFile none\n"
        )
        # A home of its own, so that no login reads this machine's shell profile.
        write(folder / "sshd_config", f"{server}SetEnv HOME={folder}\n")
        write(folder / "known_hosts", f"10.77.0.* {(folder / 'host.pub').read_text()}")
        aliases = "".join(f"Host {host}\n HostName 10.77.0.{n}\n" for n, host in enumerate(self.HOSTS, 1))
        aliases += (
            "Host stranger\n HostName 10.77.0.1\n HostKeyAlias stranger\nHost closed\n HostName 10.77.0.1\n Port 23\n"
        )
        self.config = write(
            folder / "config",
            f"{aliases}Host *\n IdentityFile {folder}/user\n UserKnownHostsFile {folder}/known_hosts\n",
        )

        self.hub = self.add_namespace("hub")
        self.ip(self.hub, "link", "add", "br0", "up", "type", "bridge")
        self.ip(self.hub, "addr", "add", "10.77.0.254/24", "dev", "br0")
        for number, host in enumerate(self.HOSTS, 1):
            namespace = self.add_namespace(host)
            self.ip(
                self.hub,
                "link",
                "add",
                f"to-{host}",
                "up",
                "master",
                "br0",
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                namespace,
            )
            self.ip(namespace, "addr", "add", f"10.77.0.{number}/24", "dev", "eth0")
            self.ip(namespace, "link", "set", "eth0", "up")
            self.start(host, namespace, {host: "127.0.1.1"}, "sshd", "-D", "-e", "-f", folder / "sshd_config")
            wait_for(lambda host=host: "listening" in (folder / f"{host}.log").read_text(), 10)
        self.wrap("ssh", self.hub)
        self.variables = {"PATH": f"{folder}/bin:{os.environ['PATH']}"}

    def set_link(self, host, state):
        self.ip(self.hub, "link", "set", f"to-{host}", state)

    def down(self):
        super().down()
        shutil.rmtree(self.folder)
