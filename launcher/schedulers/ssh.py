"""Starting a job's nodes over SSH, and holding on to them: a node that loses its line ends its workers."""

import contextlib
import fnmatch
import json
import os
import select
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import launcher
from launcher.console import say
from launcher.errors import EXIT_FAILED, EXIT_STOPPED, LaunchError, raise_all
from launcher.launch.command import shell_line
from launcher.launch.job import Job
from launcher.launch.plan import LaunchPlan
from launcher.launch.topology import ssh_hosts
from launcher.runs.events import Diagnosis
from launcher.runs.lease import HEAD, already_running, node_lease
from launcher.runs.notify import notify
from launcher.runs.record import add_event, make_folders, record_launch
from launcher.runs.signals import StopWatch
from launcher.storage import Json

LINE_TIMEOUT_S = 15
PROBE_TIMEOUT_S = 120
HOST_RETURN_S = 120
PARALLEL_PROBES = 64
FORWARDED = ("NCCL_*", "TORCH_NCCL_*", "GLOO_*")
PROBE_MARK = "fmlaunch-probe "


def ssh_command(plan: LaunchPlan) -> list[str]:
    """Nothing here touches host-key checking. BatchMode makes a question an error, rather than a hang."""
    config = plan.settings.launch.ssh_config
    options = [
        "BatchMode=yes",
        f"ConnectTimeout={LINE_TIMEOUT_S}",
        "ServerAliveInterval=5",
        "ServerAliveCountMax=3",
    ]
    return [
        "ssh",
        *["-F", os.path.expanduser(config)] * bool(config),
        "-T",
        *(f"-o{option}" for option in options),
        "--",
    ]


@dataclass(frozen=True)
class SshJob:
    plan: LaunchPlan
    job: Job
    node_script: str

    def remote(self, host: str, *args: str) -> list[str]:
        # The login shell may be any; it only has to start bash.
        return [
            *ssh_command(self.plan),
            host,
            shell_line(["bash", "-c", 'eval "$0"', self.node_script, *args]),
        ]

    def greeting(self) -> bytes:
        """Variables go through stdin, where neither `ps` nor a record shows them."""
        patterns = [
            *FORWARDED,
            *(p for line in self.plan.settings.launch.forward_env for p in line.replace(",", " ").split()),
        ]
        chosen = {
            name: value for name, value in os.environ.items() if any(fnmatch.fnmatchcase(name, p) for p in patterns)
        }
        return json.dumps(chosen).encode() + b"\n"

    def healthy_hosts(self, spares: bool = False) -> dict[str, str]:
        """The hosts to run on, each with its address; or an error that names every host that is unfit."""
        wanted = self.plan.nnodes
        hosts = list(ssh_hosts(self.plan.settings))[: None if spares else wanted]
        with ThreadPoolExecutor(PARALLEL_PROBES) as pool:
            answers = dict(zip(hosts, pool.map(self._probe, hosts), strict=True))
        fit = {host: answer for host, answer in answers.items() if isinstance(answer, dict)}
        problems = (
            [answer for answer in answers.values() if isinstance(answer, LaunchError)] if len(fit) < wanted else []
        )
        fit = dict(list(fit.items())[:wanted])
        counts, asked = (
            {host: answer["gpus"] for host, answer in fit.items()},
            self.plan.settings.launch.n_gpus,
        )
        short = asked and any(counts.values()) and min(counts.values()) < asked
        if self.plan.settings.launch.device != "cpu" and (short or (not asked and len(set(counts.values())) > 1)):
            listing = ", ".join(f"{host} has {count}" for host, count in counts.items())
            problems.append(
                LaunchError(f"The hosts' GPUs differ or are too few: {listing}.", "Pass an --n_gpus that all have.")
            )
        raise_all(problems)
        return {host: answer["address"] or host.rpartition("@")[2] for host, answer in fit.items()}

    def _probe(self, host: str) -> Json | LaunchError:
        try:
            command = self.remote(host, "probe", self.plan.settings.launch.device, str(self.job.file))
            done = subprocess.run(command, input=self.greeting(), capture_output=True, timeout=PROBE_TIMEOUT_S)
        except (OSError, subprocess.TimeoutExpired) as error:
            return LaunchError(
                f"{host}: ssh failed: {getattr(error, 'strerror', 'no answer')}.", f"Try `ssh {host} true`."
            )
        _, mark, text = done.stdout.decode(errors="replace").rpartition(PROBE_MARK)
        said = " ".join(done.stderr.decode(errors="replace").split())[-300:]
        if done.returncode == 255:
            return LaunchError(
                f"{host} cannot be reached: {said}", f"`ssh {host} true` has to work without a question."
            )
        if not mark:
            hint = "It needs this folder and this fmlaunch at the same paths; --setup lines run first."
            return LaunchError(f"{host} cannot run fmlaunch: {said}", hint)
        answer: Json = json.loads(text.splitlines()[0])
        if answer["version"] != launcher.__version__:
            return LaunchError(
                f"{host} has fmlaunch {answer['version']}, not {launcher.__version__}.",
                "Install the same one.",
            )
        if not answer["sees_job"]:
            return LaunchError(f"{host} does not see {self.job.paths.logs}.", "Put --work_dir on a shared file system.")
        return LaunchError(f"{host}: {answer['fault']}", "Leave that host out.") if answer["fault"] else answer

    def run(self, script: str) -> int:
        paths, name = self.plan.paths, f"{socket.gethostname()}-{os.urandom(4).hex()}"
        make_folders(paths)
        lease = node_lease(paths.control, HEAD)
        if not lease.acquire(job=name):
            raise already_running(paths.run_id, lease.holder())
        try:
            self.job.write()
            record_launch(paths, self.plan.requested, self.plan.to_json(script))
            paths.stop_request.unlink(missing_ok=True)
            stop = StopWatch(paths)
            with stop.catching_signals():
                return self._until_over(name, stop)
        finally:
            lease.release()

    def _until_over(self, name: str, stop: StopWatch) -> int:
        paths, launch = self.plan.paths, self.plan.settings.launch
        try:
            hosts = self.healthy_hosts()
            while not stop.poll():
                paths.outcome.unlink(missing_ok=True)
                lost = self._run_once(hosts, name, stop)
                outcome = _read_word(paths.outcome)
                if outcome.isdigit():
                    return int(outcome)
                if stop.poll():
                    break
                if not outcome or not launch.max_restarts:
                    raise LaunchError(f"{lost} was lost, or its fmlaunch ended without a word.", "See the lines above.")
                say(f"{lost} was lost; checking the hosts.")
                hosts = self._await_hosts(stop) or hosts
            ended: Json = {"outcome": "stopped"}
        except LaunchError as error:
            diagnosis = Diagnosis("node", error.message, error.hint, retry=False)
            say(diagnosis.describe())
            ended = {"outcome": "failed", "diagnosis": asdict(diagnosis)}
        add_event(paths, "ended", job=name, **ended)
        notify(launch.on_event, paths, ended)
        return EXIT_STOPPED if ended["outcome"] == "stopped" else EXIT_FAILED

    def _await_hosts(self, stop: StopWatch) -> dict[str, str] | None:
        deadline = time.monotonic() + min(HOST_RETURN_S, self.plan.settings.launch.start_timeout)
        while not stop.poll():
            try:
                return self.healthy_hosts(spares=True)
            except LaunchError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(2)
        return None

    def _run_once(self, hosts: dict[str, str], name: str, stop: StopWatch) -> str:
        """Until all nodes have ended, or one has without the job's being over. Returns the first to end."""
        shared = [
            "--job",
            name,
            "--start",
            os.urandom(4).hex(),
            "--on_line",
            "--master_addr",
            next(iter(hosts.values())),
        ]
        lines = {}
        for rank, host in enumerate(hosts):
            names = ["--hosts", ",".join(hosts)] if rank == 0 else []
            command = self.remote(host, "node", str(self.job.file), "--node_rank", str(rank), *shared, *names)
            lines[host] = _Line(command, host, self.greeting())
        ended: dict[str, float] = {}
        try:
            while len(ended) < len(lines):
                stop.poll()
                for host, line in lines.items():
                    if not line.is_up():
                        ended.setdefault(host, time.monotonic())
                # Nodes without a leader, or with nothing left to do, end by themselves; a lost one ends the rest.
                is_over = bool(ended) and _read_word(self.plan.paths.outcome).isdigit()
                broken = any(lines[host].process.returncode not in (0, EXIT_STOPPED) for host in ended)
                if ended and time.monotonic() - min(ended.values()) > (0.5 if broken and not is_over else 60):
                    break
                time.sleep(0.1)
        finally:
            for line in lines.values():
                line.hang_up()
            for line in lines.values():
                line.wait()
        return next(iter(ended))


def _read_word(path: Path) -> str:
    with contextlib.suppress(OSError):
        os.listdir(path.parent)  # Makes NFS look again.
        return path.read_text().strip()
    return ""


class _Line:
    """One ssh process: its output labelled, and a byte a second sent down it."""

    def __init__(self, command: list[str], host: str, greeting: bytes) -> None:
        pipe = subprocess.PIPE
        # A session of its own, so that Ctrl-C reaches us and not ssh.
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True
        )
        streams = ((self.process.stdout, True), (self.process.stderr, False))
        self.relays = [threading.Thread(target=self._relay, args=[*one, host], daemon=True) for one in streams]
        for relay in self.relays:
            relay.start()
        self._sent = 0.0
        self._send(greeting)

    def is_up(self) -> bool:
        if time.monotonic() - self._sent > 1:
            self._send(b"\n")
        return self.process.poll() is None

    def hang_up(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(LINE_TIMEOUT_S + 5)
        self.process.kill()
        self.process.wait()
        for relay in self.relays:
            relay.join(1)

    def _send(self, data: bytes) -> None:
        assert self.process.stdin
        self._sent = time.monotonic()
        with contextlib.suppress(OSError):
            self.process.stdin.write(data)

    @staticmethod
    def _relay(stream: IO[bytes], is_stdout: bool, host: str) -> None:
        with stream, open(stream.fileno(), errors="replace", closefd=False) as lines:
            for line in lines:
                say(f"[{host}] {line.rstrip()}", is_stdout)


def receive_greeting() -> None:
    """On a node: take the head's variables. Read by the byte, so that what follows stays in the pipe."""
    line = b"".join(iter(lambda: os.read(0, 1).strip(b"\n"), b""))
    os.environ.update(json.loads(line or "{}"))


def watch_line(on_lost: Callable[[], None]) -> None:
    """On a node: sshd would leave us running for hours after a cut link, so silence counts as a hang-up."""

    def watch() -> None:
        while select.select([0], [], [], LINE_TIMEOUT_S)[0] and os.read(0, 4096):
            pass
        on_lost()

    threading.Thread(target=watch, daemon=True).start()
