"""The commands that need torch. The launcher runs them in a subprocess, and reads JSON from its stdout."""

import contextlib
import json
import sys
from pathlib import Path

from launcher.config.trainer_args import parse_trainer_args
from launcher.errors import InputError, shorten
from launcher.pretrain.checkpoint.export import export_checkpoint
from launcher.pretrain.tools.chat import chat
from launcher.pretrain.tools.compare import compare_models
from launcher.pretrain.tools.evaluate import evaluate_run
from launcher.pretrain.tools.found_model import find_model
from launcher.pretrain.tools.generate import generate_text
from launcher.pretrain.tools.saved_model import load_saved_model
from launcher.runs.checkpoints import Checkpoint, find_checkpoint
from launcher.runs.tool_calls import (
    ChatRequest,
    CompareRequest,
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
    """`args` are a tool's name and its request as JSON. Prints the result as one line of JSON, or a chat's answers."""
    result: Record
    stdout = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # A model's own code may print.
        match args:
            case [ExportRequest.tool, request]:
                result = export(ExportRequest.model_validate(json.loads(request)))
            case [GenerateRequest.tool, request]:
                result = generate(GenerateRequest.model_validate(json.loads(request)))
            case [EvalRequest.tool, request]:
                result = evaluate(EvalRequest.model_validate(json.loads(request)))
            case [CompareRequest.tool, request]:
                result = compare_models(CompareRequest.model_validate(json.loads(request)))
            case [ChatRequest.tool, request]:
                chat(ChatRequest.model_validate(json.loads(request)), stdout)
                return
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
    found = find_model(request)
    if request.chat:
        found.check_it_can_chat()
    return generate_text(load_saved_model(found), request)


def evaluate(request: EvalRequest) -> EvalResult:
    return evaluate_run(find_model(request), parse_trainer_args(request.entry_args), request)


def _checkpoint_of(request: ToolRequest) -> Checkpoint:
    return find_checkpoint(Path(request.checkpoints), request.step)
