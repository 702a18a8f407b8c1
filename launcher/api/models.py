"""Exporting, sampling from and scoring a run's model. That needs torch, and so happens in a subprocess."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from launcher.api.elsewhere import call_in_directory
from launcher.api.planning import plan_for_advice
from launcher.api.records import find_named_run, recorded_launch
from launcher.config.launching import Device
from launcher.config.layers import Flags
from launcher.config.settings import Settings
from launcher.config.training import Precision
from launcher.errors import EXIT_FAILED, InputError
from launcher.launch.command import BUNDLED_ENTRY
from launcher.runs.checkpoints import find_checkpoint
from launcher.runs.manifest import EXPORT_MARK_NAME
from launcher.runs.tool_calls import (
    EvalRequest,
    EvalResult,
    ExportFormat,
    ExportRequest,
    ExportResult,
    GenerateRequest,
    GenerateResult,
    ToolRequest,
)
from launcher.storage import Record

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


def saved_model(work_dir: str | None, run_id: str, step: int | None, flags: Flags) -> SavedModel:
    """With no `step`, the latest checkpoint is meant. `flags` go on top of the run's settings."""
    recorded = recorded_launch(find_named_run(work_dir, run_id), flags)
    request = call_in_directory(recorded.directory, partial(_shared_request, step=step), recorded.settings)
    return SavedModel(request, recorded.directory)


def _shared_request(settings: Settings, step: int | None) -> ToolRequest:
    plan = plan_for_advice(settings.without("scheduler"))
    checkpoint = find_checkpoint(plan.paths.checkpoints, step)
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


def generate_text(model: SavedModel, sampling: Mapping[str, object], device: Device) -> GenerateResult:
    """`sampling` has the fields that are a `GenerateRequest`'s own."""
    request = GenerateRequest.model_validate({**dict(model.request), **sampling})
    return _run_tool(request, GenerateResult, device, model.directory)


def evaluate_model(model: SavedModel, samples: int, max_new_tokens: int | None, device: Device) -> EvalResult:
    request = EvalRequest(**dict(model.request), samples=samples, max_new_tokens=max_new_tokens)
    return _run_tool(request, EvalResult, device, model.directory)


def _run_tool(request: ToolRequest, result_type: type[Result], device: Device, directory: str) -> Result:
    command = [sys.executable, str(BUNDLED_ENTRY), request.tool, json.dumps(request.to_json())]
    variables = {**os.environ, "FMLAUNCH_DEVICE": device}
    done = subprocess.run(command, stdout=subprocess.PIPE, env=variables, cwd=directory)
    if done.returncode:
        raise ToolFailed(done.returncode if done.returncode > 0 else EXIT_FAILED)
    return result_type.model_validate(json.loads(done.stdout.splitlines()[-1]))
