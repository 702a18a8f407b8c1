import contextlib
import io
import json
import sys

import pytest

from launcher.api import models
from launcher.cli import model as commands
from launcher.pretrain.tools.found_model import working_in
from launcher.pretrain.tools.main import run_tool
from launcher.runs.tool_calls import ChatRequest


@pytest.fixture
def fm(fm, monkeypatch):
    """The tools run in this process too. `typed` is what a chat finds on stdin."""

    def run_here(request, result_type, _device, directory):
        with working_in(directory), contextlib.redirect_stdout(io.StringIO()) as out:
            run_tool([request.tool, json.dumps(request.to_json())])
        return result_type.model_validate_json(out.getvalue())

    def chat_here(model, options, _device):
        run_tool(["chat", json.dumps(ChatRequest(**dict(model), **options).to_json())])

    def run(*args, typed=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
        return fm(*args)

    monkeypatch.setattr(models, "_run_tool", run_here)
    monkeypatch.setattr(commands, "chat_with", chat_here)
    return run
