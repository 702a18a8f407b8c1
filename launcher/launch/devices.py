"""What each node trains on, and with how many processes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from launcher.config.launching import Device
from launcher.config.settings import Settings
from launcher.errors import InputError, LaunchError
from launcher.hardware.gpus import Detection, Gpu, detect_gpus
from launcher.launch.capabilities import Capabilities
from launcher.launch.findings import Findings
from launcher.launch.nodes import Nodes

CORES_PER_GPU = 2
ASKS_FOR_CORES = r"^--(exclusive|cpus-per-)|^-c ?\d"


@dataclass(frozen=True)
class Devices:
    kind: Device
    """`auto` only where remote nodes have yet to look."""
    per_node: int | None
    """Processes. None where each remote node will count its own GPUs."""
    gpus: tuple[Gpu, ...] = ()
    """All that are visible on this machine; the first `per_node` are used."""
    mixed: bool = False
    """Whether the machine has GPUs of several kinds."""


def devices_to_request(settings: Settings, nodes: Nodes, capabilities: Capabilities, findings: Findings) -> Devices:
    """For remote nodes."""
    kind, per_node = settings.machines.device, settings.machines.n_gpus
    slots = sorted({count for count in nodes.hosts.values() if count})
    if per_node is None and slots:
        if len(slots) > 1:
            raise InputError(f"The hosts have different slots: {', '.join(map(str, slots))}.", "Pass one --n_gpus.")
        per_node = slots[0]
        findings.derive("hosts", n_gpus=per_node)
    if per_node is None and kind == "cpu" and capabilities.starts_nodes:
        per_node = 1
        findings.derive("CPU", n_gpus=per_node)
    if capabilities.queues:
        if per_node is None:
            raise InputError(
                f"A GPU job for {settings.scheduler.name} must say how many GPUs per node it wants.",
                "Pass --n_gpus 8, or --device cpu for none.",
            )
        has_directive = any(re.search(ASKS_FOR_CORES, line) for line in settings.scheduler.directives)
        if settings.scheduler.cpus_per_task is None and not has_directive:
            # A scheduler's own default is one core per node, which all of its ranks would then share.
            cores = per_node if kind == "cpu" else per_node * CORES_PER_GPU
            findings.derive("the number of ranks", cpus_per_task=cores)
    return Devices(kind, per_node)


def local_devices(
    settings: Settings, capabilities: Capabilities, environ: Mapping[str, str], findings: Findings
) -> Devices:
    """For this machine, through NVML."""
    kind, per_node = settings.machines.device, settings.machines.n_gpus
    if kind == "auto" and capabilities.queues:
        # A node that the queue has given no GPU must fail, and not train on its cores.
        kind = "cuda"
        findings.derive("the job asked for GPUs", device=kind)
    detection = Detection()
    if kind != "cpu":
        with findings.collecting():
            detection = detect_gpus(environ)
    findings.warn(*detection.warnings, about_this_node=True)
    if kind == "auto":
        kind = "cpu" if detection.absent_because else "cuda"
        findings.derive(detection.absent_because or "NVML", device=kind)
    elif detection.absent_because:
        message = f"device cuda was asked for, but {detection.absent_because}."
        findings.block(LaunchError(message, "Use --scheduler for other machines, or --device cpu."))

    visible = len(detection.gpus)
    if per_node is None:
        per_node = visible or 1
        findings.derive("visible GPUs" if visible else "CPU", n_gpus=per_node)
    elif 0 < visible < per_node:
        message = f"{settings.describe('n_gpus')} is more than the {visible} visible GPUs."
        findings.block(InputError(message, f"Pass --n_gpus {visible}, or widen CUDA_VISIBLE_DEVICES."))
    return Devices(kind, per_node, tuple(detection.gpus), detection.mixed)
