"""Looking at a launch's data and adapter beforehand, so that no job waits in a queue only to fail at its start."""

import json
import logging
import os
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired

from launcher import progress
from launcher.config.model import load_model_spec
from launcher.config.model_folder import ADAPTER_CONFIG_NAME, local_file
from launcher.errors import InputError
from launcher.launch.plan import LaunchPlan
from launcher.runs.heartbeat import beat_file
from launcher.runs.tool_calls import ModelPreviewRequest, Preview, PreviewRequest
from launcher.sizing.fit import known_shape
from launcher.storage import Record

logger = logging.getLogger(__name__)

# Without the first entry of the path, which is the working directory and could shadow a module.
CHILD_CODE = "import sys; del sys.path[0]; from {module} import main; main()"
TIMEOUT_S = 120
"""Without a sign of progress. Comparing a large base with the one that an adapter names takes longer."""


def preview_data(plan: LaunchPlan, is_watched: bool) -> None:
    """Warns of likely mistakes, and raises the error that the workers would raise.

    A launch that is watched would only hear the same twice. But if it resumes, a refusal must come before the run's
    state changes.
    """
    start = plan.start
    resumed = start.checkpoint if start and start.data_position else None
    if not (plan.batch and _is_worth_a_look(plan, is_watched)):
        return
    job = plan.job
    request = PreviewRequest(
        settings=job.to_values(),
        cache_dir=job.paths.cache_dir,
        vocabulary=load_model_spec(job.model.config_path).vocab_size,
        rows_per_step=plan.batch.global_batch_size,
        resumed=str(resumed.path) if resumed else "",
    )
    _tell(_ask("launcher.data.preview", request, "The data"), is_watched)


def preview_model(plan: LaunchPlan, is_watched: bool = False) -> None:
    """The same, for what only torch can tell: an unknown family's layers, and whether an adapter fits its base."""
    if not (plan.start and _is_worth_a_look(plan, is_watched=False)):
        return
    job, start = plan.job, plan.start
    if start.checkpoint:
        has_adapter = start.checkpoint.manifest.adapter is not None
    else:
        is_second_point = job.model.pretrained_model not in ("", start.weights)  # Which may be FM9G's adapter.
        has_adapter = bool(local_file(start.weights, ADAPTER_CONFIG_NAME) or (job.lora.lora_r and is_second_point))
    is_split = max(job.parallel.tp_size, job.parallel.cp_size, job.parallel.ep_size) > 1
    has_unknown_layers = (job.lora.lora_r or is_split) and not known_shape(
        load_model_spec(job.model.config_path), job.batch
    )
    if has_adapter or (has_unknown_layers and _is_worth_a_look(plan, is_watched)):
        request = ModelPreviewRequest(
            settings=job.to_values(),
            checkpoints=job.paths.save,
            has_adapter=has_adapter,
            world_size=plan.topology.world_size,
        )
        _tell(_ask("launcher.pretrain.preview", request, "The model"), is_watched)


def _is_worth_a_look(plan: LaunchPlan, is_watched: bool) -> bool:
    sees_files = plan.capabilities.shares_files or not plan.topology.is_remote
    if not (plan.entry_point.is_bundled and sees_files) or plan.skips_checks or plan.is_unchecked:
        return False
    return not is_watched or bool(plan.predecessor or (plan.start and plan.start.data_position))


def _tell(preview: Preview, is_watched: bool) -> None:
    if preview.refusal:
        raise InputError(preview.refusal, preview.hint)
    if not is_watched:
        for warning in preview.warnings:
            logger.warning(warning)


def _ask(module: str, request: Record, subject: str) -> Preview:
    """A look that fails is no reason to keep a job from its nodes."""
    command = [sys.executable, "-c", CHILD_CODE.format(module=module)]
    with tempfile.TemporaryDirectory() as control:
        env = os.environ | {"CUDA_VISIBLE_DEVICES": "", progress.CONTROL_VARIABLE: control, "LOCAL_RANK": "0"}
        with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True, errors="replace", env=env) as child:
            try:
                out, err = _output_of(child, json.dumps(request.to_json()), beat_file(Path(control), 0), subject)
            except TimeoutExpired:
                return Preview(warnings=[f"{subject} was not looked at, since that got nowhere in {TIMEOUT_S} s."])
            finally:
                child.kill()
    if child.returncode:
        reason = err.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        return Preview(warnings=[f"{subject} could not be looked at: {reason}"])
    return Preview.model_validate(json.loads(out.splitlines()[-1]))


def _output_of(child: "Popen[str]", request: str | None, heartbeat: Path, subject: str) -> tuple[str, str]:
    """Waits for as long as the child reports progress."""
    last_beat = b""
    while True:
        try:
            return child.communicate(request, TIMEOUT_S)
        except TimeoutExpired:
            beat = heartbeat.read_bytes() if heartbeat.exists() else b""
            if beat == last_beat:
                raise
            logger.info(f"{subject} is still being looked at; --skip_checks leaves that to the job.")
            request, last_beat = None, beat
