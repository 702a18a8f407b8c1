"""Submitting many runs at once: as one Slurm array for each kind of request, or elsewhere as a job each."""

import os
import re
from pathlib import Path

from launcher.errors import InputError, LaunchError
from launcher.launch.command import shell_line
from launcher.launch.plan import LaunchPlan
from launcher.runs.ids import slug
from launcher.schedulers.slurm import Slurm
from launcher.schedulers.submission import Submission


def submit_all(plans: list[LaunchPlan], parallel: int | None) -> list[str]:
    submissions = [Submission.of(plan) for plan in plans]
    if any(plan.settings.launch.scheduler != "slurm" for plan in plans):
        if parallel:
            raise InputError("--parallel works for local and Slurm sweeps only.", "Leave it out.")
        return [submission.submit() for submission in submissions]
    # The tasks of an array share their directives.
    groups: dict[tuple[str, ...], list[Submission]] = {}
    for submission in submissions:
        directives = tuple(re.findall(r"(?m)^#SBATCH (?!--job-name).*", submission.script))
        groups.setdefault(directives, []).append(submission)
    for first, *_ in groups.values():
        if not first.plan.settings.launch.skip_checks:
            Slurm().check(first.plan, first.script)
    return [_submit_array(directives, group, parallel) for directives, group in groups.items()]


def _submit_array(directives: tuple[str, ...], group: list[Submission], parallel: int | None) -> str:
    scripts = shell_line(one.job.paths.job_script for one in group)
    lines = ["#!/bin/bash", *directives, f"scripts=({scripts})", 'exec bash "${scripts[SLURM_ARRAY_TASK_ID]}"\n']
    options = [f"--array=0-{len(group) - 1}" + f"%{parallel}" * bool(parallel)]
    options.append(f"--job-name=fm-{slug(group[0].plan.settings.train.exp_group)}")
    for submission in group:
        submission.record()
    try:
        job_id = Slurm().submit_to(group[0].plan, "\n".join(lines), Path(os.devnull), *options)
    except LaunchError as error:
        for submission in group:
            submission.note_refusal(error)
        raise
    for task, submission in enumerate(group):
        submission.note_job(f"{job_id}_{task}")
    return job_id
