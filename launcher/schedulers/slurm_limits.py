"""What sbatch accepts, even with --test-only, although the job could never start or would soon be killed."""

import logging
import math
import os
import re

from launcher.errors import InputError, LaunchError
from launcher.launch.checks import host_memory_needed
from launcher.launch.plan import LaunchPlan
from launcher.schedulers.commands import call
from launcher.units import GIB, parse_time_limit, size

logger = logging.getLogger(__name__)

MIB = 2**20
# Roughly what Python, torch and a CUDA context take before any tensor.
RANK_BYTES = GIB
DEFAULT_MAX_ARRAY_SIZE = 1001

Partition = dict[str, str]
"""The fields that scontrol shows."""


def fields_of(line: str) -> dict[str, str]:
    """Of a job or a partition, as scontrol shows it. A later match may stand in a comment or a path."""
    return dict(reversed(re.findall(r"(\w+)=(\S*)", line)))


def max_array_size() -> int:
    configured = _configuration().get("MaxArraySize", "")
    return max(1, int(configured)) if configured.isdigit() else DEFAULT_MAX_ARRAY_SIZE


def _configuration() -> dict[str, str]:
    """Empty if the site keeps it to itself."""
    try:
        return dict(re.findall(r"(?m)^(\w+) *= (\S*)", call(["scontrol", "show", "config"])))
    except LaunchError:
        return {}


def check_limits(plan: LaunchPlan, options: set[str]) -> None:
    """`options` are those that the job's directives set."""
    lines = call(["scontrol", "--oneliner", "--all", "show", "partition"]).splitlines()
    partitions = [fields_of(line) for line in lines if "PartitionName=" in line]
    wanted = plan.scheduler.partition or os.environ.get("SBATCH_PARTITION")
    if wanted:
        chosen = [one for one in partitions if one["PartitionName"] in wanted.split(",")]
    else:
        chosen = [one for one in partitions if one["Default"] == "YES"]
    if plan.scheduler.partition and not chosen:
        known = ", ".join(one["PartitionName"] for one in partitions)
        raise InputError(f"There is no partition {plan.scheduler.partition}.", f"This cluster has: {known}.")
    excesses = [_excess(partition, plan.scheduler.time, plan.topology.nnodes) for partition in chosen]
    if excesses and all(excesses):
        hint = "Ask for less, or choose another --partition. If your QOS lifts the limit, pass --skip_checks."
        raise InputError(f"{excesses[0]}, so the job would wait for ever.", hint)
    sets_memory = {"--mem", "--mem-per-cpu", "--mem-per-gpu", "--exclusive"} & options
    if chosen and not sets_memory and not any(name.startswith("SBATCH_MEM_") for name in os.environ):
        _check_default_memory(plan, chosen[0])


def _check_default_memory(plan: LaunchPlan, partition: Partition) -> None:
    granted = _default_memory(plan, partition) or _default_memory(plan, _configuration())
    tensors = host_memory_needed(plan)
    needed = tensors + RANK_BYTES * plan.topology.nproc_per_node
    if not granted or granted >= needed:
        return
    message = f"Without --mem each node gets {size(granted)}, but the job needs about {size(needed)} or more."
    hint = f"Pass --mem {math.ceil(2 * needed / GIB)}G, or --mem 0 for all of a node's."
    if granted < tensors:
        raise InputError(message, hint)
    logger.warning(f"{message} {hint}")


def _default_memory(plan: LaunchPlan, fields: dict[str, str]) -> int | None:
    """In bytes. None if these fields set none."""
    per_gpu = re.search(r"DefMemPerGPU=(\d+)", fields.get("JobDefaults", ""))
    if per_gpu and plan.topology.devices.kind != "cpu":
        return int(per_gpu[1]) * MIB * plan.topology.nproc_per_node
    for key, count in (("DefMemPerCPU", plan.scheduler.cpus_per_task), ("DefMemPerNode", 1)):
        if count and fields.get(key, "").isdigit():
            return int(fields[key]) * MIB * count
    return None


def _excess(partition: Partition, time: str, nnodes: int) -> str | None:
    name, limit = partition["PartitionName"], partition["MaxTime"]
    if time and limit[0].isdigit() and parse_time_limit(time) > parse_time_limit(limit):
        return f"time {time} is over partition {name}'s limit of {limit} (a longer run is requeued by itself)"
    most = min(int(partition[key]) for key in ("MaxNodes", "TotalNodes") if partition[key].isdigit())
    if not int(partition["MinNodes"]) <= nnodes <= most:
        return f"nnodes {nnodes} is outside partition {name}'s limits of {partition['MinNodes']} to {most}"
    return None
