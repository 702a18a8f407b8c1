"""The commands that need torch. The command line runs them in a subprocess, and reads JSON from its stdout."""

import contextlib
import json
import sys
from pathlib import Path

from launcher.config.trainer_args import parse_trainer_args
from launcher.pretrain.checkpoint.export import export_checkpoint
from launcher.pretrain.tools import inference
from launcher.runs.checkpoints import find_checkpoint
from launcher.storage import Json


def run_tool(name: str, request: Json) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        result = tool_result(name, request)
    print(json.dumps(result))


def tool_result(name: str, request: Json) -> Json:
    checkpoint = find_checkpoint(Path(request["checkpoints"]), request["step"])
    if name == "export":
        export_checkpoint(checkpoint, Path(request["output"]), request["format"], request["precision"])
        return {"step": checkpoint.step, "format": request["format"], "path": request["output"]}
    tool = {"generate": inference.generate, "eval": inference.score}[name]
    return tool(checkpoint, parse_trainer_args(request["entry_args"]), request)
