"""`fmlaunch prepare` and `fmlaunch lr`."""

import contextlib
import logging

import click

from launcher.api.data import PreparedLaunch, prepare_launch
from launcher.cli.options import SettingsCommand, json_option, print_json
from launcher.config.layers import Flags
from launcher.console import ProgressBar
from launcher.data.report import data_report, format_report
from launcher.sizing.learning_rate import BASE_LR, BASE_TOKENS, LrAdvice, advise_lr

logger = logging.getLogger(__name__)


@click.command("prepare", cls=SettingsCommand)
@json_option
def prepare_command(flags: Flags, extra_args: list[str], as_json: bool) -> None:
    """Tokenise a launch's data beforehand, and report on it."""
    prepared = _prepare_with_bar(flags, extra_args)
    report = data_report(prepared.batch, prepared.data, prepared.tokenizer, prepared.global_batch_size)
    if as_json:
        print_json(report)
    else:
        click.echo(format_report(report))


@click.command("lr", cls=SettingsCommand)
@click.option(
    "--base_lr",
    type=click.FloatRange(0, 1, min_open=True),
    default=BASE_LR,
    help="The rate at 4M tokens. 1.5e-4 suits 30B to 70B.",
)
@click.option("--mistral_or_gemma", is_flag=True, help="Divide by 6, whatever the model's config says.")
@json_option
def lr_command(flags: Flags, extra_args: list[str], base_lr: float, mistral_or_gemma: bool, as_json: bool) -> None:
    """Advise a learning rate for a launch's batch."""
    prepared = _prepare_with_bar(flags, extra_args)
    advice = advise_lr(
        prepared.batch,
        prepared.model,
        prepared.data.train,
        prepared.global_batch_size,
        base_lr,
        mistral_or_gemma,
        prepared.is_lora,
    )
    for text in advice.warnings:
        logger.warning(text)
    if as_json:
        print_json(advice)
    else:
        click.echo(_describe(advice))


def _prepare_with_bar(flags: Flags, extra_args: list[str]) -> PreparedLaunch:
    with contextlib.closing(ProgressBar(plain=True)) as bar:
        return prepare_launch(flags, extra_args, lambda share: bar.show("preparing", share, 1))


def _describe(advice: LrAdvice) -> str:
    formula = f"{advice.base_lr:g} x sqrt({advice.target_tokens_per_update:,.0f} / {BASE_TOKENS:,})"
    if advice.divisor > 1:
        formula += f" / {advice.divisor}, for Mistral and Gemma"
    if advice.lora_factor > 1:
        formula += f" x {advice.lora_factor}, for LoRA"
    return (
        f"lr {advice.lr:.3e} = {formula}\n"
        f"A step has {advice.tokens_per_update:,} tokens, of which {advice.valid_ratio:.1%} are targets "
        f"(counted on {advice.rows_counted:,} of the run's {advice.rows:,} rows).\n"
        "This is a rule of thumb, from LLaMA at 7B to 13B."
    )
