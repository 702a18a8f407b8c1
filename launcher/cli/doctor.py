"""`fmlaunch doctor`."""

import os
from collections.abc import Iterator

import click

from launcher.api.health import FAILED, OK, WARNING, Finding, judge_ranks
from launcher.cli.options import Flags, SettingsCommand, json_option, print_json
from launcher.cli.trials import run_trial, trial_name, trial_plan
from launcher.config.layers import resolve
from launcher.config.settings import Layer, Settings
from launcher.console import columns, say
from launcher.errors import EXIT_FAILED, LaunchError
from launcher.launch.checks import check_plan
from launcher.launch.command import BUNDLED_ENTRY
from launcher.launch.plan import make_plan
from launcher.storage import read_json

LINK_TEST = BUNDLED_ENTRY.parent / "distributed" / "link_test.py"
HANG_TIMEOUT_S, START_TIMEOUT_S = 120, 300
TIME_LIMIT = "15m"


@click.command("doctor", cls=SettingsCommand)
@json_option
def doctor_command(flags: Flags, extra_args: list[str], as_json: bool) -> int:
    """Check a launch, and test its nodes and their links."""
    settings = resolve(flags, extra_args)
    if not (settings.chosen("config") or settings.train.pretrained_model or settings.launch.entry):
        # No job was named, so the machines alone are meant, and not the default config's eight GPUs.
        settings = settings.without("n_gpus") if settings["n_gpus"].layer == Layer.FILE else settings
        findings = []
    else:
        findings = list(_quick_checks(settings))
    findings += _test_nodes(settings)
    healthy = all(finding.result != FAILED for finding in findings)
    if as_json:
        print_json({"ok": healthy, "checks": [vars(finding) for finding in findings]})
    else:
        click.echo(columns([(one.result, one.check, one.detail) for one in findings]))
    return 0 if healthy else EXIT_FAILED


def _quick_checks(settings: Settings) -> Iterator[Finding]:
    plan = check_plan(make_plan(settings, os.environ))
    yield from (Finding("launch", FAILED, f"{problem.message} {problem.hint}") for problem in plan.problems)
    yield from (Finding("launch", WARNING, text) for text in plan.warnings)
    if not plan.problems:
        yield Finding("launch", OK, "the checks before a launch pass")


def _test_nodes(settings: Settings) -> list[Finding]:
    flags: Flags = {"entry": str(LINK_TEST), "pass_settings": False, "hang_timeout": HANG_TIMEOUT_S}
    flags |= {} if settings.chosen("start_timeout") else {"start_timeout": START_TIMEOUT_S}
    queued = settings.launch.scheduler not in ("local", "ssh")
    try:
        plan = trial_plan(settings, trial_name("doctor"), flags | ({"time": TIME_LIMIT} if queued else {}))
        say(f"Testing {plan.nnodes} node{'s' * (plan.nnodes > 1)}{', once the queue starts the job' * queued} ...")
        state = run_trial(plan)
    except LaunchError as problem:
        return [Finding("nodes", FAILED, " ".join(str(problem).split()))]
    report = read_json(plan.paths.logs / "doctor.json")
    if state.state != "finished" or not report:
        cause = (
            state.diagnosis.describe()
            if state.diagnosis
            else f"The test ended as {state.state}; see {plan.paths.logs}."
        )
        return [Finding("nodes", FAILED, cause)]
    plan.paths.record.unlink()  # It is no run to list. The job's script may still need the rest.
    return list(judge_ranks(report["ranks"]))
