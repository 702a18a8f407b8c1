"""Commands on a job's hosts, over the user's own ssh."""

import contextlib
import json
import os
import subprocess
import threading
import time
from dataclasses import dataclass
from typing import IO

from launcher import console
from launcher.config.launching import SchedulerSettings
from launcher.launch.command import shell_line
from launcher.schedulers.variables import forwarded
from launcher.supervisor.agent import SESSION_TIMEOUT_S

KEEP_ALIVE_S = 1


def ssh_command(settings: SchedulerSettings) -> list[str]:
    """Nothing here touches host-key checking. BatchMode makes a question an error, rather than a hang."""
    command = ["ssh"]
    if settings.ssh_config:
        command += ["-F", os.path.expanduser(settings.ssh_config)]
    options = ["BatchMode=yes", f"ConnectTimeout={SESSION_TIMEOUT_S}", "ServerAliveInterval=5", "ServerAliveCountMax=3"]
    return [*command, "-T", *(f"-o{option}" for option in options), "--"]


@dataclass(frozen=True)
class RemoteFmlaunch:
    """How fmlaunch is run on a host: through the node script, with its `setup` lines."""

    settings: SchedulerSettings
    node_script: str

    def command(self, host: str, *args: str) -> list[str]:
        # The login shell may be any; it only has to start bash.
        return [*ssh_command(self.settings), host, shell_line(["bash", "-c", 'eval "$0"', self.node_script, *args])]

    def variables_line(self) -> bytes:
        """The first line of its stdin. Neither `ps` nor a record shows what goes that way."""
        chosen = {name: os.environ[name] for name in forwarded(self.settings, os.environ)}
        return json.dumps(chosen).encode() + b"\n"


class SshSession:
    """One ssh process that runs a node: its output labelled with the host, and a byte per second sent to it."""

    def __init__(self, remote: RemoteFmlaunch, host: str, args: list[str]) -> None:
        # A session of its own, so that Ctrl-C reaches us and not ssh.
        self._process = subprocess.Popen(
            remote.command(host, *args),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._relays = [
            threading.Thread(target=_relay, args=[self._process.stdout, host, True], daemon=True),
            threading.Thread(target=_relay, args=[self._process.stderr, host, False], daemon=True),
        ]
        for relay in self._relays:
            relay.start()
        self._sent_at = 0.0
        self._send(remote.variables_line())

    def poll(self) -> int | None:
        """Its exit status, or None while it runs. A node ends itself unless this is called every few seconds."""
        if time.monotonic() - self._sent_at > KEEP_ALIVE_S:
            self._send(b"\n")
        return self._process.poll()

    def hang_up(self) -> None:
        """The node then ends its workers."""
        assert self._process.stdin
        self._process.stdin.close()

    def wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(SESSION_TIMEOUT_S + 5)
        self._process.kill()
        self._process.wait()
        for relay in self._relays:
            relay.join(1)

    def _send(self, data: bytes) -> None:
        assert self._process.stdin
        self._sent_at = time.monotonic()
        with contextlib.suppress(OSError):
            self._process.stdin.write(data)


def _relay(stream: IO[bytes], host: str, from_stdout: bool) -> None:
    with stream, open(stream.fileno(), errors="replace", closefd=False) as lines:
        for line in lines:
            console.relay(f"[{host}] {line.rstrip()}", from_stdout)
