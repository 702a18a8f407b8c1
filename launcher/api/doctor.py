"""Checking a launch, and testing its nodes and their links with a small job."""

import logging
from collections.abc import Iterator, Sequence

from launcher.api.health import CheckResult, HealthCheck, judge_ranks
from launcher.api.planning import plan_launch
from launcher.api.trials import run_trial, trial_name, trial_plan
from launcher.config.layers import Flags, resolve
from launcher.config.settings import Layer, Settings
from launcher.errors import LaunchError
from launcher.launch.command import BUNDLED_ENTRY
from launcher.runs.events import RunState
from launcher.runs.link_report import LINK_REPORT_NAME, LinkReport
from launcher.schedulers.registry import scheduler_named
from launcher.storage import Record

logger = logging.getLogger(__name__)

LINK_TEST = BUNDLED_ENTRY.parent / "distributed" / "link_test.py"
HANG_TIMEOUT_S = 120
START_TIMEOUT_S = 300
TIME_LIMIT = "15m"


class DoctorReport(Record):
    """The fields of `fmlaunch doctor --json`."""

    ok: bool
    checks: list[HealthCheck]


def examine(flags: Flags, extra_args: Sequence[str]) -> DoctorReport:
    settings = resolve(flags, extra_args)
    checks: list[HealthCheck] = []
    if settings.chosen("config") or settings.text("pretrained_model") or settings.entry.target:
        checks += _check_launch(settings)
    elif settings.layer("n_gpus") == Layer.FILE:
        # No job was named, so the machines alone are meant, and not the default config's eight GPUs.
        settings = settings.without("n_gpus")
    checks += _test_nodes(settings)
    return DoctorReport(ok=all(check.result is not CheckResult.FAILED for check in checks), checks=checks)


def _check_launch(settings: Settings) -> Iterator[HealthCheck]:
    plan = plan_launch(settings)
    for problem in plan.problems:
        detail = f"{problem.error.message} {problem.error.hint}"
        yield HealthCheck(check="launch", result=CheckResult.FAILED, detail=detail)
    for warning in plan.warnings:
        yield HealthCheck(check="launch", result=CheckResult.WARNING, detail=warning.text)
    if not plan.problems:
        yield HealthCheck(check="launch", result=CheckResult.OK, detail="the checks before a launch pass")


def _test_nodes(settings: Settings) -> list[HealthCheck]:
    def failure(detail: str) -> list[HealthCheck]:
        return [HealthCheck(check="nodes", result=CheckResult.FAILED, detail=detail)]

    flags = {"entry": str(LINK_TEST), "pass_settings": False, "snapshot": False, "hang_timeout": HANG_TIMEOUT_S}
    if not settings.chosen("start_timeout"):
        flags["start_timeout"] = START_TIMEOUT_S
    queues = scheduler_named(settings.scheduler.name).capabilities.queues
    if queues:
        flags["time"] = TIME_LIMIT
    try:
        plan = trial_plan(settings, trial_name("doctor"), flags)
        nodes = "1 node" if plan.topology.nnodes == 1 else f"{plan.topology.nnodes} nodes"
        logger.info(f"Testing {nodes}, once the queue starts the job ..." if queues else f"Testing {nodes} ...")
        run = run_trial(plan)
    except LaunchError as problem:
        return failure(" ".join(str(problem).split()))
    if run.diagnosis:
        return failure(run.diagnosis.describe())
    report = LinkReport.read(plan.paths.logs / LINK_REPORT_NAME)
    if run.state is not RunState.FINISHED or not report:
        return failure(f"The test ended as {run.state}; see {plan.paths.logs}.")
    plan.paths.record.unlink()  # It is no run to list. The job's script may still need the rest.
    return list(judge_ranks(report.ranks))
