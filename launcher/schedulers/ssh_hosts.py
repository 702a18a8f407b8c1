"""Finding out, before any node starts, which of a job's hosts are fit for it."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import launcher
from launcher.errors import LaunchError, raise_all
from launcher.launch.devices import Devices
from launcher.launch.frozen_job import FrozenJob
from launcher.launch.topology import Topology
from launcher.schedulers.ssh_session import RemoteFmlaunch
from launcher.supervisor.agent import PROBE_MARK, HostProbe

PROBE_TIMEOUT_S = 120
PARALLEL_PROBES = 64
SSH_FAILED = 255


def healthy_hosts(
    remote: RemoteFmlaunch, job: FrozenJob, topology: Topology, use_spares: bool, bad: list[str]
) -> dict[str, str]:
    """The hosts to run on, each with its address. Raises an error that names every host that is unfit."""
    hosts = [host for host in topology.nodes.hosts if host not in bad]
    if not use_spares:
        hosts = hosts[: topology.nnodes]
    with ThreadPoolExecutor(PARALLEL_PROBES) as pool:
        probes = {host: pool.submit(_probe, remote, job, topology.devices, host) for host in hosts}
    fit: dict[str, HostProbe] = {}
    problems: list[LaunchError] = []
    for host, probe in probes.items():
        try:
            fit[host] = probe.result()
        except LaunchError as problem:
            problems.append(problem)
        if len(fit) == topology.nnodes:
            problems = []  # Spares have taken their place.
            break
    counts = {host: probe.gpus for host, probe in fit.items()}
    if _gpus_do_not_suit(list(counts.values()), topology.devices):
        listing = ", ".join(f"{host} has {count}" for host, count in counts.items())
        message = f"The hosts' GPUs differ or are too few: {listing}."
        problems.append(LaunchError(message, "Pass an --n_gpus that all have."))
    raise_all(problems)
    return {host: probe.address or host.rpartition("@")[2] for host, probe in fit.items()}


def _gpus_do_not_suit(counts: list[int], devices: Devices) -> bool:
    if devices.kind == "cpu" or not any(counts):
        return False
    if devices.per_node:
        return min(counts) < devices.per_node
    return len(set(counts)) > 1


def _probe(remote: RemoteFmlaunch, job: FrozenJob, devices: Devices, host: str) -> HostProbe:
    command = remote.command(host, "probe", devices.kind, str(job.file))
    try:
        done = subprocess.run(command, input=remote.variables_line(), capture_output=True, timeout=PROBE_TIMEOUT_S)
    except OSError as error:
        raise LaunchError(f"{host}: ssh failed: {error.strerror}.", f"Try `ssh {host} true`.") from None
    except subprocess.TimeoutExpired:
        raise LaunchError(f"{host}: ssh failed: no answer.", f"Try `ssh {host} true`.") from None
    said = " ".join(done.stderr.decode(errors="replace").split())[-300:]
    if done.returncode == SSH_FAILED:
        raise LaunchError(f"{host} cannot be reached: {said}", f"`ssh {host} true` has to work without a question.")
    _, mark, answer = done.stdout.decode(errors="replace").rpartition(PROBE_MARK)
    if not mark:
        hint = "It needs this folder and this fmlaunch at the same paths; --setup lines run first."
        raise LaunchError(f"{host} cannot run fmlaunch: {said}", hint)
    probe = HostProbe.model_validate_json(answer.splitlines()[0])
    if probe.version != launcher.__version__:
        raise LaunchError(f"{host} has fmlaunch {probe.version}, not {launcher.__version__}.", "Install the same one.")
    if not probe.sees_job:
        raise LaunchError(f"{host} does not see {job.paths.logs}.", "Put --work_dir on a shared file system.")
    if probe.fault:
        raise LaunchError(f"{host}: {probe.fault}", "Leave that host out.")
    return probe
