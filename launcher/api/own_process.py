"""Planning the launch of `fmlaunch run` or `resume`, which has its process to itself.

That process may go on to supervise the run, so a resume changes its directory. The public API must not come here.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.api.planning import plan_launch
from launcher.api.records import find_named_run, recorded_launch
from launcher.config.layers import Flags, resolve
from launcher.config.settings import Settings
from launcher.errors import InputError
from launcher.launch.plan import LaunchPlan
from launcher.schedulers.registry import scheduler_named


@dataclass(frozen=True)
class LaunchOptions:
    dry_run: bool
    as_json: bool
    follow: bool
    detach: bool


def plan_run(flags: Flags, extra_args: Sequence[str], options: LaunchOptions) -> LaunchPlan:
    return _plan(resolve(flags, extra_args), options)


def plan_resume(run_id: str, flags: Flags, extra_args: Sequence[str], options: LaunchOptions) -> LaunchPlan:
    """`work_dir`, among the flags, says where to find the run. The process is then where the run was launched."""
    changes = dict(flags)
    paths = find_named_run(str(changes.pop("work_dir", "")), run_id)
    recorded = recorded_launch(paths, changes, extra_args or None)
    os.chdir(recorded.directory)
    return _plan(recorded.settings, options)


def _plan(settings: Settings, options: LaunchOptions) -> LaunchPlan:
    queues = scheduler_named(settings.scheduler.name).capabilities.queues
    if options.detach and (queues or options.follow):
        message = "--detach is for a local or SSH run that you do not follow."
        raise InputError(message, "A submitted job is detached already.")
    returns_at_once = options.dry_run or options.detach or (queues and not options.follow)
    if options.as_json and not returns_at_once:
        message = "--json needs --dry-run, --detach or a scheduler."
        raise InputError(message, "For a running job use `fmlaunch status --json`.")
    return plan_launch(settings)
