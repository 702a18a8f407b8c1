"""`fmlaunch export`, `generate`, `chat` and `eval`."""

import contextlib
import logging
import math
import sys
from collections.abc import Iterator, Sequence

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from launcher.api.model_names import find_named_model, find_named_models
from launcher.api.models import (
    ToolFailed,
    chat_with,
    compare_models,
    evaluate_model,
    export_model,
    generate_text,
    model_requests,
    saved_model,
)
from launcher.api.records import work_folder
from launcher.cli.options import Command, Function, json_option, print_json, run_argument, work_dir_option
from launcher.config.launching import Device
from launcher.config.training import Precision
from launcher.config.urls import refuse_url
from launcher.console import columns, printable
from launcher.errors import shorten
from launcher.runs.ids import list_runs
from launcher.runs.retention import StepChoice
from launcher.runs.tool_calls import EvalResult, ExportFormat

logger = logging.getLogger(__name__)


def _step_choice(_ctx: click.Context, _param: click.Parameter, text: str | None) -> StepChoice:
    if text is None:
        return None
    if text.strip().lower() == "best":
        return "best"
    if not text.strip().isdecimal():
        raise click.BadParameter(f"{shorten(text)} is neither a step nor `best`.")
    return int(text)


device_option = click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto")
step_option = click.option(
    "--step",
    metavar="STEP",
    callback=_step_choice,
    help="The run's checkpoint to use, or `best` by eval_loss. [the latest]",
)
trust_option = click.option("--trust_remote_code", is_flag=True, help="Run the Python code that comes with a model.")


def of_a_checkpoint(command: Function) -> Function:
    return run_argument()(step_option(json_option(work_dir_option(command))))


def of_any_model(command: Function) -> Function:
    return step_option(json_option(work_dir_option(trust_option(device_option(command)))))


def _complete_model(ctx: click.Context, _param: click.Parameter, incomplete: str) -> list[CompletionItem]:
    names = ["last", *list_runs(work_folder(ctx.params.get("work_dir")))]
    runs = [CompletionItem(name) for name in names if name.startswith(incomplete)]
    return runs or [CompletionItem(incomplete, type="dir")]


def _finite(_ctx: click.Context, _param: click.Parameter, value: float) -> float:
    if not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number.")
    return value


def sampling_options(command: Function) -> Function:
    temperature = click.option(
        "--temperature",
        type=click.FloatRange(0),
        default=0.8,
        callback=_finite,
        help="0 always takes the likeliest token. [0.8]",
    )
    top_p = click.option(
        "--top_p", type=click.FloatRange(0, 1, min_open=True), default=0.95, callback=_finite, show_default=True
    )
    seed = click.option("--seed", type=click.IntRange(0, 2**32), default=0, show_default=True)
    return temperature(top_p(seed(command)))


def _warn_of_idle_sampling_flags() -> None:
    context = click.get_current_context()
    for name in ("top_p", "seed"):
        if not context.params["temperature"] and context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            logger.warning(f"--{name} has no effect with --temperature 0.")


@contextlib.contextmanager
def _exiting_as_the_tool_did() -> Iterator[None]:
    try:
        yield
    except ToolFailed as failure:
        raise click.exceptions.Exit(failure.exit_status) from None


@click.command("export", cls=Command)
@of_a_checkpoint
@click.option(
    "--format",
    type=click.Choice(["hf", "fm9g", "peft"]),
    default="hf",
    help="Hugging Face, the old .pt, or a LoRA's adapter alone. [hf]",
)
@click.option("--output", metavar="FOLDER", help="[export-STEP, beside the checkpoint]")
@click.option("--precision", type=click.Choice(["fp32", "bf16", "fp16"]), help="[the one that it was trained in]")
def export_command(
    run_id: str,
    step: StepChoice,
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
@click.argument("name", metavar="MODEL", shell_complete=_complete_model)
@click.option("--prompt", default="", help="The text to continue.")
@click.option("--chat", is_flag=True, help="Put the prompt as a user's turn.")
@click.option("--max_new_tokens", type=click.IntRange(1), default=200, show_default=True)
@sampling_options
@of_any_model
def generate_command(
    name: str,
    step: StepChoice,
    as_json: bool,
    work_dir: str | None,
    trust_remote_code: bool,
    device: Device,
    **sampling: object,
) -> None:
    """Sample text from a model.

    MODEL is a run's ID, a model's folder, or a hub name.
    """
    (model,) = model_requests([find_named_model(work_dir, name)], step, {}, trust_remote_code)
    _warn_of_idle_sampling_flags()
    with _exiting_as_the_tool_did():
        result = generate_text(model, sampling, device)
    if as_json:
        print_json(result)
    else:
        text = result.prompt + result.text if result.continues_prompt else result.text
        click.echo(printable(text) if sys.stdout.isatty() else text)


@click.command("chat", cls=Command)
@click.argument("name", metavar="MODEL", shell_complete=_complete_model)
@click.option("--system", metavar="TEXT", help="A system message, which stays when the history is cleared.")
@click.option("--max_new_tokens", type=click.IntRange(1), default=1000, help="Of each answer. [1000]")
@sampling_options
@of_any_model
def chat_command(
    name: str, step: StepChoice, work_dir: str | None, trust_remote_code: bool, device: Device, **options: object
) -> None:
    """Talk to a model.

    MODEL is a run's ID, a model's folder, or a hub name. Each line of stdin is a turn. /clear forgets the history,
    and /exit or Ctrl-D ends the chat.
    """
    (model,) = model_requests(find_named_models(work_dir, [name]), step, {}, trust_remote_code)
    _warn_of_idle_sampling_flags()
    with _exiting_as_the_tool_did():
        chat_with(model, options, device)


@click.command("eval", cls=Command)
@click.argument("names", metavar="MODEL...", nargs=-1, required=True, shell_complete=_complete_model)
@click.option("--eval_data", metavar="PATH", help="[the first run's own evaluation data]")
@click.option("--src_txt", metavar="COLUMN")
@click.option("--tgt_txt", metavar="COLUMN")
@click.option("--eval_rows", metavar="N", help="Rows of each source for the loss, or `none` for no limit. [all]")
@click.option("--max_length", metavar="N", help="Tokens per row. [the first run's, or as many as fit, up to 4096]")
@click.option("--samples", type=click.IntRange(0), default=200, help="Answers to generate for ROUGE-L and BLEU. [200]")
@click.option("--max_new_tokens", type=click.IntRange(1), help="[twice the longest reference]")
@of_any_model
def eval_command(
    names: tuple[str, ...],
    step: StepChoice,
    as_json: bool,
    work_dir: str | None,
    trust_remote_code: bool,
    device: Device,
    samples: int,
    max_new_tokens: int | None,
    **settings: str | None,
) -> None:
    """Score models on held-out data.

    Each MODEL is a run's ID, a model's folder, or a hub name. Several are set side by side, on the same records.
    """
    flags = {key: text for key, text in settings.items() if text is not None}
    named = find_named_models(work_dir, names) if len(names) > 1 else [find_named_model(work_dir, names[0])]
    models = model_requests(named, step, flags, trust_remote_code)
    with _exiting_as_the_tool_did():
        if len(named) == 1 and named[0].run:
            comparison = None
            results = [evaluate_model(models[0], samples, max_new_tokens, device)]
        else:
            comparison = compare_models(models, flags, samples, max_new_tokens, device)
            results = comparison.models
    if as_json:
        print_json(comparison if len(results) > 1 else results[0])
    else:
        click.echo(_table(results))
        for note in dict.fromkeys(result.note for result in results if result.note):
            logger.info(note)
    for warning in comparison.warnings if comparison else ():
        logger.warning(warning)


def _table(results: Sequence[EvalResult]) -> str:
    """A column for each model. A row that none of them has is left out."""
    by_model = [_cells(result) for result in results]
    rows = [("", *(result.model or "" for result in results))] if len(results) > 1 else []
    for label in dict.fromkeys(label for cells in by_model for label in cells):
        row = [cells.get(label) for cells in by_model]
        if any(row):
            rows.append((label, *(cell or "-" for cell in row)))
    return columns(rows)


def _cells(result: EvalResult) -> dict[str, str | None]:
    scores = {"loss": result.loss, "perplexity": result.perplexity, "ROUGE-L": result.rouge_l, "BLEU": result.bleu}
    if len(result.tasks) > 1:
        scores.update((f"loss of {task}", loss) for task, loss in result.tasks.items())
    cells = {label: None if score is None else f"{score:.5g}" for label, score in scores.items()}
    return {"step": None if result.step is None else str(result.step), **cells}
