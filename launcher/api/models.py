"""Exporting, sampling from and scoring a run's model. That needs torch, and so happens in a subprocess."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import TypeVar

from launcher.api.planning import plan_for_advice
from launcher.config.launching import Device
from launcher.config.settings import Settings
from launcher.config.training import Precision
from launcher.errors import EXIT_FAILED, InputError
from launcher.launch.command import BUNDLED_ENTRY
from launcher.runs.checkpoints import find_checkpoint
from launcher.runs.manifest import EXPORT_MARK_NAME
from launcher.runs.tool_calls import ExportFormat, ExportRequest, ExportResult, ToolRequest
from launcher.storage import Record

Result = TypeVar("Result", bound=Record)


@dataclass
class ToolFailed(Exception):
    """The subprocess has said why, on our stderr."""

    exit_status: int


def saved_model(settings: Settings, step: int | None) -> ToolRequest:
    """The part that all requests share. `settings` are a run's, and with no `step` its latest checkpoint is meant."""
    plan = plan_for_advice(settings.without("scheduler"))
    checkpoint = find_checkpoint(plan.paths.checkpoints, step)
    return ToolRequest(
        checkpoints=str(plan.paths.checkpoints), step=checkpoint.step, entry_args=list(plan.entry_point.args)
    )


def export_model(
    model: ToolRequest, format: ExportFormat, output: str | None, precision: Precision | None
) -> ExportResult:
    """`output` may be new, an empty folder, or an earlier export."""
    if not output:
        name = f"export-{model.step}" if format == "hf" else f"export-{model.step}-{format}"
        output = os.path.abspath(os.path.join(model.checkpoints, name))
    if os.path.lexists(output) and not os.path.exists(os.path.join(output, EXPORT_MARK_NAME)):
        if not os.path.isdir(output) or os.path.islink(output) or os.listdir(output):
            raise InputError(f"{output} exists, and is no earlier export.", "Name a new --output.")
        os.rmdir(output)
    request = ExportRequest(**dict(model), format=format, output=output, precision=precision)
    return run_tool(request, ExportResult, "cpu")


def run_tool(request: ToolRequest, result_type: type[Result], device: Device) -> Result:
    command = [sys.executable, str(BUNDLED_ENTRY), request.tool, json.dumps(request.to_json())]
    done = subprocess.run(command, stdout=subprocess.PIPE, env={**os.environ, "FMLAUNCH_DEVICE": device})
    if done.returncode:
        raise ToolFailed(done.returncode if done.returncode > 0 else EXIT_FAILED)
    return result_type.model_validate(json.loads(done.stdout.splitlines()[-1]))
