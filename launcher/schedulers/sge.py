"""Grid Engine."""

import contextlib
import math
import os
import re
from collections.abc import Sequence

from launcher.config.launching import SchedulerSettings
from launcher.errors import InputError, LaunchError
from launcher.launch.capabilities import Capabilities
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import RunState
from launcher.schedulers.base import JobStatus
from launcher.schedulers.batch import SCRIPT_SETTINGS, BatchScheduler
from launcher.schedulers.commands import call, job_id_in
from launcher.schedulers.rendering import Variables, directive
from launcher.schedulers.variables import for_qsub
from launcher.units import parse_mebibytes

QUEUE_LIMITS = {"h_rt", "s_rt"}


class GridEngine(BatchScheduler):
    template = "sge.sh.j2"
    capabilities = Capabilities(
        settings=SCRIPT_SETTINGS | {"parallel_env"},
        ends_survivors=False,
        masks_gpus=False,
        forgets_ended_jobs=True,
        gives_notice=True,
    )
    releaser = ("qrls",)

    def warnings(self, settings: SchedulerSettings) -> list[str]:
        return for_qsub(settings, os.environ)[1]

    def own_variables(self, plan: LaunchPlan, shared: Variables) -> Variables:
        """A resource that is consumed by the slot is multiplied by the slots, so each asks for its share."""
        slots, by_slot = _slots_per_host(plan), _resources(consumable="YES")
        gpus = plan.topology.nproc_per_node / (slots if "gpu" in by_slot else 1)
        mebibytes = parse_mebibytes(plan.scheduler.mem) if plan.scheduler.mem else 0
        return {
            "slots": slots,
            "gpu_request": f"{math.floor(gpus * 10**4) / 10**4:g}",  # Rounded up, the sum would be more than there is.
            "memory_request": mebibytes // (slots if "mem_free" in by_slot else 1),
        }

    def check(self, plan: LaunchPlan, script: str) -> None:
        _check_parallel_environment(plan)
        # The check takes what the hosts only measure, such as free memory, for absent.
        measured = _resources(consumable="NO") - QUEUE_LIMITS
        lines = script.splitlines(keepends=True)
        kept = [line for line in lines if not (line.startswith("#$") and measured & {*re.findall(r"(\w+)=", line)})]
        try:
            call(["qsub", "-w", "v"], "".join(kept))
        except LaunchError as error:
            # qsub exits 1 for every refusal, and for a master that is down, and has no structured answer.
            if "no suitable queues" not in error.message:
                raise
            hint = "It would wait for ever. Ask for less, or for another --partition; --skip_checks submits it anyway."
            raise InputError(error.message, hint) from None

    def submit(self, plan: LaunchPlan, script: str) -> str:
        command = ["qsub", "-terse", "-V", *(["-h"] if plan.predecessor else [])]
        env = for_qsub(plan.scheduler, os.environ)[0]
        # Grid Engine drops these for its own safety. The node's script gives them their names back.
        env |= {f"FMLAUNCH_KEPT_{name}": env[name] for name in env if name.startswith(("LD_", "PYTHON"))}
        return job_id_in(call(command, script, env=env), r"(?m)^(\d+)", "qsub")

    def job_statuses(self, job_ids: Sequence[str]) -> dict[str, JobStatus]:
        # Columns: id, priority, name, user, state.
        rows = re.findall(r"(?m)^ *(\d+) +\S+ +\S+ +\S+ +(\w+)", call(["qstat", "-u", "*"]))
        return {job: _status_of(job, code) for job, code in rows if job in job_ids}

    def cancel(self, job_id: str) -> None:
        call(["qdel", job_id], harmless="does not exist")


def _status_of(job: str, code: str) -> JobStatus:
    """A code is a string of letters, such as `Eqw`. A job in error waits until `qmod -cj` clears that."""
    if "E" in code:
        shown = call(["qstat", "-j", job], harmless="do not exist")
        reason = re.search(r"(?m)^error reason +\d+: +(?:.*?\]: )?(.*)", shown)
        return JobStatus(RunState.QUEUED, f"{code}: {reason[1]}" if reason else code)
    if code == "Rt":
        return JobStatus(RunState.QUEUED, "Rt: if it stays so, `fmlaunch stop` and `resume` submit it anew")
    state = RunState.QUEUED if "q" in code else RunState.RUNNING
    return JobStatus(state, code, is_held="h" in code, is_rerun="R" in code and "d" not in code)


def _qconf(*options: str) -> list[list[str]]:
    """The words of each line. None where there is no answer, as for a dry run on another machine."""
    with contextlib.suppress(LaunchError):
        return [line.split() for line in call(["qconf", *options]).splitlines()]
    return []


def _resources(consumable: str) -> set[str]:
    """Their names. `YES` is for those that are consumed by the slot."""
    # Columns: name, shortcut, type, relation, requestable, consumable.
    return {name for words in _qconf("-sc") if words[5:6] == [consumable] for name in words[:2]}


def _parallel_environment(plan: LaunchPlan) -> dict[str, str]:
    return {words[0]: words[1] for words in _qconf("-sp", directive(plan.scheduler.parallel_env)) if len(words) > 1}


def _slots_per_host(plan: LaunchPlan) -> int:
    """Unless the user has chosen, as many as the parallel environment gives each host."""
    cores = plan.scheduler.cpus_per_task or 1
    if plan.requested.chosen("cpus_per_task") or plan.topology.nnodes * cores == 1:
        return cores
    rule = _parallel_environment(plan).get("allocation_rule", "")
    return int(rule) if rule.isdigit() else cores


def _check_parallel_environment(plan: LaunchPlan) -> None:
    slots, nnodes, name = _slots_per_host(plan), plan.topology.nnodes, plan.scheduler.parallel_env
    if nnodes * slots == 1:
        return
    environment = _parallel_environment(plan)
    rule, other = environment.get("allocation_rule", ""), "choose another --parallel_env; `qconf -spl` lists them."
    if rule.isdigit() and int(rule) != slots:
        message = f"The parallel environment {name} gives each host {rule} slots, and not {slots}."
        raise InputError(message, f"Pass --cpus_per_task {rule}, or {other}")
    if nnodes > 1 and rule == "$pe_slots":
        raise InputError(f"The parallel environment {name} has only one host for a job.", other.capitalize())
    if nnodes > 1 and environment.get("control_slaves") == "FALSE":
        raise InputError(f"The parallel environment {name} does not allow `qrsh -inherit`.", other.capitalize())
