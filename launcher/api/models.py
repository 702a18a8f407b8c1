"""Exporting, sampling from and scoring a model. That needs torch, and so happens in a subprocess."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from launcher.api.elsewhere import call_in_directory
from launcher.api.model_names import NamedModel
from launcher.api.planning import plan_for_advice
from launcher.api.records import find_named_run, recorded_launch
from launcher.config.launching import Device
from launcher.config.layers import Flags, override
from launcher.config.settings import Settings
from launcher.config.training import Precision
from launcher.errors import EXIT_FAILED, InputError
from launcher.launch.command import BUNDLED_ENTRY
from launcher.process import die_with_parent
from launcher.runs.checkpoints import find_checkpoint
from launcher.runs.manifest import EXPORT_MARK_NAME
from launcher.runs.paths import RunPaths
from launcher.runs.retention import StepChoice, best_step
from launcher.runs.tool_calls import (
    ChatRequest,
    CompareRequest,
    CompareResult,
    EvalRequest,
    EvalResult,
    ExportFormat,
    ExportRequest,
    ExportResult,
    GenerateRequest,
    GenerateResult,
    ModelRequest,
    ToolRequest,
)
from launcher.storage import Record

logger = logging.getLogger(__name__)

Result = TypeVar("Result", bound=Record)


@dataclass
class ToolFailed(Exception):
    """The subprocess has said why, on our stderr."""

    exit_status: int


@dataclass(frozen=True)
class SavedModel:
    request: ToolRequest
    """The part that all requests share."""
    directory: str
    """Where its relative paths start."""


def saved_model(work_dir: str | None, run_id: str, step: StepChoice, flags: Flags) -> SavedModel:
    """With no `step`, the latest checkpoint is meant. `flags` go on top of the run's settings."""
    return _saved_model(find_named_run(work_dir, run_id), step, flags)


def _saved_model(run: RunPaths, step: StepChoice, flags: Flags) -> SavedModel:
    recorded = recorded_launch(run, flags)
    request = call_in_directory(recorded.directory, partial(_shared_request, step=step), recorded.settings)
    if step == "best":
        logger.info(f"The best checkpoint of {run.run_id} is that of step {request.step}.")
    return SavedModel(request, recorded.directory)


def _shared_request(settings: Settings, step: StepChoice) -> ToolRequest:
    plan = plan_for_advice(settings.without("scheduler"))
    checkpoint = find_checkpoint(plan.paths.checkpoints, best_step(plan.paths.checkpoints) if step == "best" else step)
    return ToolRequest(
        checkpoints=str(plan.paths.checkpoints), step=checkpoint.step, entry_args=list(plan.entry_point.args)
    )


def export_model(
    model: SavedModel, format: ExportFormat, output: str | None, precision: Precision | None
) -> ExportResult:
    """`output` may be new, an empty folder, or an earlier export. If it is relative, it starts where we are."""
    shared = model.request
    if not output:
        name = f"export-{shared.step}" if format == "hf" else f"export-{shared.step}-{format}"
        output = os.path.join(model.directory, shared.checkpoints, name)
    output = os.path.abspath(os.path.expanduser(output))
    if os.path.lexists(output) and not os.path.exists(os.path.join(output, EXPORT_MARK_NAME)):
        if not os.path.isdir(output) or os.path.islink(output) or os.listdir(output):
            raise InputError(f"{output} exists, and is no earlier export.", "Name a new --output.")
        os.rmdir(output)
    request = ExportRequest(**dict(shared), format=format, output=output, precision=precision)
    return _run_tool(request, ExportResult, "cpu", model.directory)


def model_requests(
    models: Sequence[NamedModel], step: StepChoice, flags: Flags, trust_remote_code: bool
) -> list[ModelRequest]:
    """`step` is that of every run among them. `flags` go on top of the first run's settings."""
    if step is not None and not any(model.run for model in models):
        hint = "Leave it out, or name the folder of that checkpoint."
        raise InputError(f"--step chooses among a run's checkpoints, and {models[0].name} is no run.", hint)
    requests = []
    for model in models:
        if model.run:
            saved = _saved_model(model.run, step, flags)
            request = ModelRequest(**dict(saved.request), directory=saved.directory)
            flags = {}
        else:
            request = ModelRequest(checkpoints="", step=None, entry_args=[], source=model.source, directory=os.getcwd())
        requests.append(request.model_copy(update={"name": model.name, "trust_remote_code": trust_remote_code}))
    return requests


def generate_text(model: ModelRequest, sampling: Mapping[str, object], device: Device) -> GenerateResult:
    """`sampling` has the fields that a `GenerateRequest` has besides."""
    request = GenerateRequest.model_validate({**dict(model), **sampling})
    return _run_tool(request, GenerateResult, device, model.directory)


def chat_with(model: ModelRequest, options: Mapping[str, object], device: Device) -> None:
    """The subprocess has our stdin and stdout. `options` has the fields that a `ChatRequest` has besides."""
    request = ChatRequest.model_validate({**dict(model), **options})
    command, variables = _command(request), _variables(device)
    # Left behind, it would go on reading the terminal.
    with subprocess.Popen(command, env=variables, cwd=model.directory, preexec_fn=die_with_parent) as chat:
        while chat.returncode is None:
            try:
                chat.wait()
            except KeyboardInterrupt:
                # A terminal sends Ctrl-C to the subprocess too, where it may end no more than one answer.
                if not os.isatty(0):
                    chat.kill()
                    raise
    _check_status(chat.returncode)


def evaluate_model(model: ModelRequest, samples: int, max_new_tokens: int | None, device: Device) -> EvalResult:
    """For a run's model."""
    request = EvalRequest(**dict(model), samples=samples, max_new_tokens=max_new_tokens)
    return _run_tool(request, EvalResult, device, model.directory)


def compare_models(
    models: list[ModelRequest], flags: Flags, samples: int, max_new_tokens: int | None, device: Device
) -> CompareResult:
    """On the data of the first run among them, which has been given `flags`; or else on what those name."""
    run = next((model for model in models if not model.source), None)
    settings = {}
    if not run:
        if not flags.get("eval_data"):
            hint = "Name some with --eval_data, or name a run as well, whose data is then used."
            raise InputError(f"{models[0].name} is no run, so it has no evaluation data.", hint)
        given = override(Settings({}), flags)
        settings = {key: given[key].value for key in flags}
        settings["eval_data"] = os.path.expanduser(given.text("eval_data"))
    request = CompareRequest(models=models, settings=settings, samples=samples, max_new_tokens=max_new_tokens)
    return _run_tool(request, CompareResult, device, (run or models[0]).directory)


def _run_tool(
    request: ToolRequest | CompareRequest, result_type: type[Result], device: Device, directory: str
) -> Result:
    done = subprocess.run(_command(request), stdout=subprocess.PIPE, env=_variables(device), cwd=directory)
    _check_status(done.returncode)
    return result_type.model_validate(json.loads(done.stdout.splitlines()[-1]))


def _command(request: ToolRequest | CompareRequest) -> list[str]:
    return [sys.executable, str(BUNDLED_ENTRY), request.tool, json.dumps(request.to_json())]


def _variables(device: Device) -> dict[str, str]:
    return {**os.environ, "FMLAUNCH_DEVICE": device}


def _check_status(returncode: int) -> None:
    if returncode:
        raise ToolFailed(returncode if returncode > 0 else EXIT_FAILED)
