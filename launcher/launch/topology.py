"""How many nodes and processes there are, which one this is, and where they meet."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from launcher.config.fields import SettingValue
from launcher.config.settings import Settings
from launcher.errors import InputError, LaunchError, shorten
from launcher.hardware.gpus import Detection, detect_gpus
from launcher.hardware.network import LOOPBACK, free_port
from launcher.launch.allocation import Allocation
from launcher.launch.hostlist import expand_hosts, read_hostfile

HOST_NAME = r"([\w][\w.-]*@)?[\w:][\w.:%-]*"
# Below Linux's ephemeral range, so that no outgoing connection holds the port by chance.
DERIVED_PORTS = range(20000, 30000)
CORES_PER_GPU = 2
ASKS_FOR_CORES = r"^--(exclusive|cpus-per-)|^-c ?\d"


@dataclass
class Findings:
    """What planning noticed. A problem stops a launch, but is only a warning in a dry run."""

    warnings: list[str] = field(default_factory=list)
    problems: list[LaunchError] = field(default_factory=list)


def ssh_hosts(settings: Settings) -> dict[str, int | None]:
    """With their slots. Any beyond `nnodes` are spares."""
    text = os.path.expanduser(settings.launch.hosts)
    if "/" in text and not os.path.isfile(text):
        raise InputError(f"The hostfile {text} does not exist.", "Name a file, or a list such as g[01-04].")
    hosts = read_hostfile(Path(text)) if os.path.isfile(text) else dict.fromkeys(expand_hosts(text))
    if not hosts:
        raise InputError("--scheduler ssh needs hosts.", "Pass --hosts g[01-04], or a hostfile.")
    for host in hosts:
        if not re.fullmatch(HOST_NAME, host):
            raise InputError(f"{shorten(host)} is not a host name.", "Put options in ~/.ssh/config.")
    if (settings.launch.nnodes or 0) > len(hosts):
        raise InputError(f"{settings.describe('nnodes')} is more than the {len(hosts)} hosts.", "Name more hosts.")
    return hosts


def place_nodes(settings: Settings, allocation: Allocation | None, findings: Findings) -> Settings:
    """For a node that is running now: flags first, then the scheduler's environment."""
    launch = settings.launch
    if allocation and launch.nnodes != 1:
        if launch.nnodes and launch.nnodes != allocation.nnodes and launch.node_rank is None:
            problem = f"{settings.describe('nnodes')} differs from the job's {allocation.nnodes} nodes."
            findings.problems.append(InputError(problem, "Leave it out, or submit a new job with --scheduler."))
        found = {key: getattr(allocation, key) for key in ("nnodes", "node_rank", "master_addr", "master_port")}
        if allocation.nnodes == 1:
            found.pop("master_addr")
        missing = {
            key: value for key, value in found.items() if value is not None and settings[key].value in (None, "")
        }
        settings = settings.derive(f"{allocation.scheduler} environment", **missing)
    launch = settings.launch
    if (launch.nnodes or 1) == 1:
        settings = _default(settings, "one node", nnodes=1, node_rank=0, master_addr=LOOPBACK)
        settings = _default(settings, "a free port", master_port=launch.master_port or free_port())
    elif launch.node_rank is None or not launch.master_addr:
        absent = ["--node_rank"] * (launch.node_rank is None) + ["--master_addr"] * (not launch.master_addr)
        findings.problems.append(
            InputError(
                f"{settings.describe('nnodes')} needs {' and '.join(absent)} on each node.",
                "Or let fmlaunch start the nodes: --scheduler ssh or slurm.",
            )
        )
        settings = _default(settings, "not given", node_rank=0, master_addr=LOOPBACK)
    if (settings.launch.node_rank or 0) >= (settings.launch.nnodes or 1):
        raise InputError(
            f"{settings.describe('node_rank')} must be below nnodes {settings.launch.nnodes}.",
            "Ranks count from 0.",
        )
    return settings


def place_request(settings: Settings) -> Settings:
    """For nodes that a scheduler will start: only their number and size are known here."""
    launch = settings.launch
    if launch.node_rank is not None:
        raise InputError(f"{settings.describe('node_rank')} is for nodes started by hand.", "Leave it out.")
    if launch.scheduler == "ssh":
        hosts = ssh_hosts(settings)
        slots = set(hosts.values()) - {None}
        if len(slots) > 1 and not launch.n_gpus:
            raise InputError(f"The hosts have different slots: {sorted(map(str, slots))}.", "Pass one --n_gpus.")
        settings = _default(settings, "hosts", nnodes=len(hosts), n_gpus=min(filter(None, slots), default=None))
    elif launch.device != "cpu" and not launch.n_gpus:
        raise InputError(
            f"A GPU job for {launch.scheduler} must say how many GPUs a node it wants.",
            "Pass --n_gpus 8, or --device cpu for none.",
        )
    settings = _default(settings, "one node", nnodes=1)
    settings = _default(settings, "CPU", n_gpus=1) if launch.device == "cpu" else settings
    if launch.scheduler != "ssh" and not any(re.search(ASKS_FOR_CORES, line) for line in launch.directives):
        # A scheduler's own default is one core a node, which all of its ranks would then share.
        cores = (settings.launch.n_gpus or 1) * (1 if launch.device == "cpu" else CORES_PER_GPU)
        settings = _default(settings, "the number of ranks", cpus_per_task=cores)
    return settings


def derive_port(settings: Settings) -> Settings:
    """Nodes that cannot ask each other yet get the same port from the run's ID."""
    port = DERIVED_PORTS[zlib.crc32(os.fsencode(settings.train.model_unique)) % len(DERIVED_PORTS)]
    address = settings.launch.master_addr
    if address and not re.fullmatch(r"[\w.%-]+|\[?[\da-fA-F]*:[\da-fA-F:.]*:[\w.%]*\]?", address):
        raise InputError(f"master_addr cannot be {shorten(address)}.", "Give a name or an address, with no port.")
    return _default(settings, "run ID", master_port=port)


def choose_devices(settings: Settings, environ: Mapping[str, str], findings: Findings) -> tuple[Settings, Detection]:
    launch, detection = settings.launch, Detection()
    if launch.device != "cpu":
        try:
            detection = detect_gpus(environ)
        except LaunchError as problem:
            findings.problems.append(problem)
    findings.warnings += detection.warnings
    if detection.absent_because and launch.device == "cuda":
        problem_text = f"device cuda was asked for, but {detection.absent_because}."
        findings.problems.append(LaunchError(problem_text, "Use --scheduler for other machines, or --device cpu."))
    elif launch.device == "auto":
        device = "cpu" if detection.absent_because else "cuda"
        settings = settings.derive(detection.absent_because or "NVML", device=device)
    visible = len(detection.gpus)
    if visible and (launch.n_gpus or 0) > visible:
        problem_text = f"{settings.describe('n_gpus')} is more than the {visible} visible GPUs."
        findings.problems.append(InputError(problem_text, f"Pass --n_gpus {visible}, or widen CUDA_VISIBLE_DEVICES."))
    return _default(settings, "visible GPUs" if visible else "CPU", n_gpus=visible or 1), detection


def _default(settings: Settings, reason: str, **values: SettingValue) -> Settings:
    return settings.derive(
        reason, **{k: v for k, v in values.items() if settings[k].value in (None, "") and v is not None}
    )
