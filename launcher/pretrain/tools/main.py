"""The commands that need torch. The launcher runs them in a subprocess, and reads JSON from its stdout."""

import contextlib
import json
import sys
from pathlib import Path

from launcher.config.trainer_args import parse_trainer_args
from launcher.data.config import DataConfig
from launcher.errors import InputError, shorten
from launcher.pretrain.checkpoint.export import export_checkpoint
from launcher.pretrain.tools.evaluate import evaluate_saved_model
from launcher.pretrain.tools.generate import generate_text
from launcher.pretrain.tools.saved_model import load_saved_model
from launcher.runs.checkpoints import Checkpoint, find_checkpoint
from launcher.runs.tool_calls import (
    EvalRequest,
    EvalResult,
    ExportRequest,
    ExportResult,
    GenerateRequest,
    GenerateResult,
    ToolRequest,
)
from launcher.storage import Record


def run_tool(args: list[str]) -> None:
    """`args` are a tool's name and its request as JSON. Prints the result as one line of JSON."""
    result: Record
    with contextlib.redirect_stdout(sys.stderr):  # A model's own code may print.
        match args:
            case [ExportRequest.tool, request]:
                result = export(ExportRequest.model_validate(json.loads(request)))
            case [GenerateRequest.tool, request]:
                result = generate(GenerateRequest.model_validate(json.loads(request)))
            case [EvalRequest.tool, request]:
                result = evaluate(EvalRequest.model_validate(json.loads(request)))
            case _:
                raise InputError(
                    f"The bundled entry point has no argument {shorten(args[0])}.",
                    "`fmlaunch --dry-run` prints the arguments that it takes.",
                )
    print(json.dumps(result.to_json()))


def export(request: ExportRequest) -> ExportResult:
    checkpoint = _checkpoint_of(request)
    export_checkpoint(checkpoint, Path(request.output), request.format, request.precision)
    return ExportResult(step=checkpoint.step, format=request.format, path=request.output)


def generate(request: GenerateRequest) -> GenerateResult:
    job = parse_trainer_args(request.entry_args)
    saved = load_saved_model(_checkpoint_of(request), job.model, job.paths.vocab)
    return generate_text(saved, request)


def evaluate(request: EvalRequest) -> EvalResult:
    job = parse_trainer_args(request.entry_args)
    checkpoint = _checkpoint_of(request)
    saved = load_saved_model(checkpoint, job.model, job.paths.vocab)
    # With the checkpoint, so that the records that are held out are those that were held out from it.
    data = DataConfig.of(job, saved.model.config.get_text_config().vocab_size, checkpoint.manifest)
    return evaluate_saved_model(saved, request, data, batch_size=job.batch.batch_size, flash_setting=job.parallel.flash)


def _checkpoint_of(request: ToolRequest) -> Checkpoint:
    return find_checkpoint(Path(request.checkpoints), request.step)
