"""`fmlaunch export`, `generate` and `eval`. Their work needs torch, and so runs in a subprocess."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import click

from launcher.cli.options import Command, Flags, json_option, print_json, run_argument, work_dir_option
from launcher.cli.run import recorded_settings
from launcher.console import columns, say
from launcher.errors import EXIT_FAILED, InputError
from launcher.launch.command import BUNDLED_ENTRY
from launcher.launch.plan import plan_for_advice
from launcher.runs.checkpoints import find_checkpoint
from launcher.runs.manifest import EXPORT_MARK_NAME
from launcher.storage import Json

device_option = click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto")


def of_a_checkpoint(command: Callable[..., None]) -> Any:
    step = click.option("--step", type=click.IntRange(0), help="The checkpoint to use. [the latest]")
    return run_argument()(step(json_option(work_dir_option(command))))


def _request(run_id: str, step: int | None, flags: Flags) -> Json:
    settings = recorded_settings(run_id, {key: value for key, value in flags.items() if value is not None})
    plan = plan_for_advice(settings.without("scheduler"), os.environ)
    checkpoint = find_checkpoint(plan.paths.checkpoints, step)
    return {
        "checkpoints": str(plan.paths.checkpoints),
        "step": checkpoint.step,
        "entry_args": plan.entry_args,
    }


def run_tool(name: str, request: Json, device: str) -> Json:
    command = [sys.executable, str(BUNDLED_ENTRY), name, json.dumps(request)]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | {"FMLAUNCH_DEVICE": device})
    if done.returncode:
        raise click.exceptions.Exit(done.returncode if done.returncode > 0 else EXIT_FAILED)
    result: Json = json.loads(done.stdout.splitlines()[-1])
    return result


@click.command("export", cls=Command)
@of_a_checkpoint
@click.option("--format", type=click.Choice(["hf", "fm9g"]), default="hf", help="Hugging Face, or the old .pt. [hf]")
@click.option("--output", metavar="FOLDER", help="[export-STEP, beside the checkpoint]")
@click.option("--precision", type=click.Choice(["fp32", "bf16", "fp16"]), help="[the one that it was trained in]")
def export_command(
    run_id: str,
    step: int | None,
    as_json: bool,
    work_dir: str | None,
    format: str,
    output: str | None,
    precision: str | None,
) -> None:
    """Write a checkpoint as a model that opens elsewhere."""
    output = output and os.path.abspath(os.path.expanduser(output))
    request = _request(run_id, step, {"work_dir": work_dir})
    output = output or os.path.abspath(
        f"{request['checkpoints']}/export-{request['step']}{'-fm9g' * (format == 'fm9g')}"
    )
    if os.path.lexists(output) and not os.path.exists(os.path.join(output, EXPORT_MARK_NAME)):
        if not os.path.isdir(output) or os.path.islink(output) or os.listdir(output):
            raise InputError(f"{output} exists, and is no earlier export.", "Name a new --output.")
        os.rmdir(output)
    result = run_tool("export", request | {"format": format, "output": output, "precision": precision}, "cpu")
    print_json(result) if as_json else click.echo(result["path"])


@click.command("generate", cls=Command)
@of_a_checkpoint
@click.option("--prompt", default="", help="The text to continue.")
@click.option("--chat", is_flag=True, help="Put the prompt as a user's turn.")
@click.option("--max_new_tokens", type=click.IntRange(1), default=200, show_default=True)
@click.option("--temperature", type=click.FloatRange(0), default=0.8, help="0 always takes the likeliest token. [0.8]")
@click.option("--top_p", type=click.FloatRange(0, 1, min_open=True), default=0.95, show_default=True)
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, show_default=True)
@device_option
def generate_command(
    run_id: str, step: int | None, as_json: bool, work_dir: str | None, device: str, **sampling: Any
) -> None:
    """Sample text from a run's model."""
    result = run_tool("generate", _request(run_id, step, {"work_dir": work_dir}) | sampling, device)
    print_json(result) if as_json else click.echo(("" if sampling["chat"] else result["prompt"]) + result["text"])


@click.command("eval", cls=Command)
@of_a_checkpoint
@click.option("--eval_data", metavar="PATH", help="[the run's own evaluation data]")
@click.option("--src_txt", metavar="COLUMN")
@click.option("--tgt_txt", metavar="COLUMN")
@click.option("--eval_rows", metavar="N", help="Rows of each source for the loss. [all]")
@click.option("--samples", type=click.IntRange(0), default=200, help="Answers to generate for ROUGE-L and BLEU. [200]")
@click.option("--max_new_tokens", type=click.IntRange(1), help="[twice the longest reference]")
@device_option
def eval_command(
    run_id: str,
    step: int | None,
    as_json: bool,
    device: str,
    samples: int,
    max_new_tokens: int | None,
    **flags: str | None,
) -> None:
    """Score a run's model on held-out data."""
    result = run_tool(
        "eval", _request(run_id, step, flags) | {"samples": samples, "max_new_tokens": max_new_tokens}, device
    )
    if as_json:
        print_json(result)
        return
    names = {"step": "step", "loss": "loss", "perplexity": "perplexity", "rouge_l": "ROUGE-L", "bleu": "BLEU"}
    rows = [
        (name, f"{result[key]:.5g}" if key != "step" else str(result[key]))
        for key, name in names.items()
        if key in result
    ]
    rows += [(f"loss of {task}", f"{loss:.5g}") for task, loss in result["tasks"].items() if len(result["tasks"]) > 1]
    click.echo(columns(rows))
    if "note" in result:
        say(result["note"])
