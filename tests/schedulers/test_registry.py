"""What each scheduler says of itself is true."""

import re
import typing

import pytest

from launcher import api
from launcher.config.launching import SchedulerName, SchedulerSettings
from launcher.launch.warnings import SCHEDULER_KEYS
from launcher.schedulers.registry import CLASSES, scheduler_named
from launcher.schedulers.ssh_session import RemoteFmlaunch
from tests.support.files import write

NEEDED = {"ssh": {"hosts": "a,b"}, "kubernetes": {"image": "i"}}
SAMPLES = {"time": "90", "cpus_per_task": 9, "mem": "1G", "directives": "--x", "hosts": "c,d"}
SAMPLES |= {"pod_env": "A=1", "pod_volume": "v:/v", "pod_resource": "a/b=1", "pod_label": "a=b"}


def test_every_name_has_its_scheduler():
    assert set(CLASSES) == set(typing.get_args(SchedulerName))


def what_runs(scheduler, **settings):
    """Without the copy of all settings that every script holds, and what is named after that or by chance."""
    plan = api.dry_run(**{"scheduler": scheduler, "model_unique": "run", "nnodes": 1, "master_port": 1} | settings)
    text = plan.script or " ".join(plan.command)
    text = re.sub(r"(?s)<<'FMLAUNCH_JOB'.*\nFMLAUNCH_JOB|name: FMLAUNCH_JOB\n[^\n]*", "", text)
    return re.sub(r"jobs/\w{12}|fm-run-\w{6}", "", text), plan.warnings


@pytest.mark.parametrize("name", CLASSES)
def test_a_setting_changes_what_a_scheduler_runs_or_gets_a_warning(name):
    samples = dict.fromkeys(SCHEDULER_KEYS, "x") | SAMPLES | {"template": str(write("own.j2", "own"))}
    needed = NEEDED.get(name, {})
    usual, _ = what_runs(name, **needed)
    acts, warned = set(), set()
    for key, value in samples.items():
        text, warnings = what_runs(name, **needed | {key: value})
        if text != usual:
            acts.add(key)
        if f"{key} has no effect: the scheduler is {name}." in warnings:
            warned.add(key)
    claimed = scheduler_named(name).capabilities.settings
    if name == "ssh":
        acts.remove("time")  # It acts only in the printed script, which a launch does not run.
    if name == "kubernetes":
        acts.add("time")  # Node 0 keeps it.
    # test_behaviour.py sees what forward_env does, which is not in the script.
    assert acts == claimed - {"forward_env"}
    assert warned == SCHEDULER_KEYS - claimed


def test_forward_env_chooses_what_goes_through_stdin(monkeypatch):
    for name in ("MY_TOKEN", "OTHER", "NCCL_DEBUG"):
        monkeypatch.setenv(name, "1")
    line = RemoteFmlaunch(SchedulerSettings(forward_env=("A, MY_*",)), "").variables_line().decode()
    assert [name in line for name in ("MY_TOKEN", "OTHER", "NCCL_DEBUG")] == [True, False, True]
