"""Looking at a launch's data beforehand, so that no job waits in a queue only to fail on its first record."""

import json
import logging
import os
import subprocess
import sys

from launcher.config.model import load_model_spec
from launcher.errors import InputError
from launcher.launch.plan import LaunchPlan
from launcher.runs.tool_calls import Preview, PreviewRequest

logger = logging.getLogger(__name__)

# Without the first entry of the path, which is the working directory and could shadow a module.
CHILD_CODE = "import sys; del sys.path[0]; from launcher.data.preview import main; main()"
TIMEOUT_S = 120


def preview_data(plan: LaunchPlan, is_watched: bool) -> None:
    """Warns of likely mistakes, and raises the error that the workers would raise.

    A launch that is watched would only hear the same twice. But if it resumes, a refusal must come before the run's
    state changes.
    """
    start = plan.start
    resumed = start.checkpoint if start and start.data_position else None
    sees_files = plan.capabilities.shares_files or not plan.topology.is_remote
    if not (plan.entry_point.is_bundled and plan.batch and sees_files) or plan.requested.entry.skip_checks:
        return
    if plan.is_unchecked or (is_watched and not resumed and not plan.predecessor):
        return
    job = plan.job
    request = PreviewRequest(
        settings=job.to_values(),
        cache_dir=job.paths.cache_dir,
        vocabulary=load_model_spec(job.model.config_path).vocab_size,
        rows_per_step=plan.batch.global_batch_size,
        resumed=str(resumed.path) if resumed else "",
    )
    preview = _ask(request)
    if preview.refusal:
        raise InputError(preview.refusal, preview.hint)
    if not is_watched:
        for warning in preview.warnings:
            logger.warning(warning)


def _ask(request: PreviewRequest) -> Preview:
    """A look that fails is no reason to keep a job from its nodes."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", CHILD_CODE],
            input=json.dumps(request.to_json()),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        )
    except subprocess.TimeoutExpired:
        return Preview(warnings=[f"The data was not looked at, since that took over {TIMEOUT_S} s."])
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        return Preview(warnings=[f"The data could not be looked at: {reason}"])
    return Preview.model_validate(json.loads(done.stdout.splitlines()[-1]))
