"""`fmlaunch export`, `generate` and `eval`."""

import contextlib
import logging
from collections.abc import Iterator

import click

from launcher.api.models import ToolFailed, evaluate_model, export_model, generate_text, saved_model
from launcher.cli.options import Command, Function, json_option, print_json, run_argument, work_dir_option
from launcher.config.launching import Device
from launcher.config.training import Precision
from launcher.config.urls import refuse_url
from launcher.console import columns
from launcher.runs.tool_calls import ExportFormat

logger = logging.getLogger(__name__)

device_option = click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto")


def of_a_checkpoint(command: Function) -> Function:
    step_option = click.option("--step", type=click.IntRange(0), help="The checkpoint to use. [the latest]")
    return run_argument()(step_option(json_option(work_dir_option(command))))


@contextlib.contextmanager
def _exiting_as_the_tool_did() -> Iterator[None]:
    try:
        yield
    except ToolFailed as failure:
        raise click.exceptions.Exit(failure.exit_status) from None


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
    format: ExportFormat,
    output: str | None,
    precision: Precision | None,
) -> None:
    """Write a checkpoint as a model that opens elsewhere."""
    if output:
        refuse_url("output", output, "command line")
    model = saved_model(work_dir, run_id, step, {})
    with _exiting_as_the_tool_did():
        result = export_model(model, format, output, precision)
    if as_json:
        print_json(result)
    else:
        click.echo(result.path)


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
    run_id: str, step: int | None, as_json: bool, work_dir: str | None, device: Device, **sampling: object
) -> None:
    """Sample text from a run's model."""
    model = saved_model(work_dir, run_id, step, {})
    with _exiting_as_the_tool_did():
        result = generate_text(model, sampling, device)
    if as_json:
        print_json(result)
    else:
        click.echo(result.text if sampling["chat"] else result.prompt + result.text)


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
    work_dir: str | None,
    device: Device,
    samples: int,
    max_new_tokens: int | None,
    **settings: str | None,
) -> None:
    """Score a run's model on held-out data."""
    flags = {key: text for key, text in settings.items() if text is not None}
    model = saved_model(work_dir, run_id, step, flags)
    with _exiting_as_the_tool_did():
        result = evaluate_model(model, samples, max_new_tokens, device)
    if as_json:
        print_json(result)
        return
    scores = {"loss": result.loss, "perplexity": result.perplexity, "ROUGE-L": result.rouge_l, "BLEU": result.bleu}
    if len(result.tasks) > 1:
        scores.update((f"loss of {task}", loss) for task, loss in result.tasks.items())
    rows = [(name, f"{score:.5g}") for name, score in scores.items() if score is not None]
    click.echo(columns([("step", str(result.step)), *rows]))
    if result.note:
        logger.info(result.note)
