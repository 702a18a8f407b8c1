"""`fmlaunch prepare` and `fmlaunch lr`."""

import os
from dataclasses import dataclass

import click

from launcher.cli.options import Flags, SettingsCommand, json_option, print_json
from launcher.config.job import TrainJob
from launcher.config.layers import resolve
from launcher.config.locate import DATASET, missing_config
from launcher.config.model import ModelSpec
from launcher.config.parallel import ParallelDims, batch_layout
from launcher.console import ProgressBar, warn
from launcher.data.prepare import DataConfig, RunData, prepare_data
from launcher.data.report import data_report, format_report
from launcher.data.tokenizers.base import Tokenizer, load_tokenizer
from launcher.data.tokenizers.locate import check_vocabulary, choose_tokenizer
from launcher.launch.plan import model_of, plan_for_advice
from launcher.sizing.learning_rate import BASE_LR, BASE_TOKENS, advise_lr


@dataclass(frozen=True)
class Prepared:
    job: TrainJob
    model: ModelSpec
    tokenizer: Tokenizer
    data: RunData
    rows_per_update: int


def _prepare(flags: Flags, extra_args: list[str]) -> Prepared:
    plan = plan_for_advice(resolve(flags, extra_args), os.environ)
    job = plan.job
    if not job.data.data and not os.path.isfile(job.data.dataset_config):
        raise missing_config(DATASET, plan.settings.train.dataset_config)
    layout = batch_layout(
        job.batch,
        ParallelDims.of(job.parallel, plan.nnodes * plan.n_gpus),
        plan.start.stored_batch if plan.start else None,
    )
    for text in plan.settings.warnings:
        warn(text)
    name = choose_tokenizer(job.model.tokenizer_path, model_of(plan).vocab_size)
    tokenizer = load_tokenizer(name, job.model.trust_remote_code)
    model = model_of(plan)  # Loading a hub model's tokenizer has fetched its config.
    check_vocabulary(name, tokenizer.size, model.vocab_size)
    bar = ProgressBar(plain=True)
    try:
        data = prepare_data(DataConfig.of(job), tokenizer, lambda share: bar.show("preparing", share, 1))
    finally:
        bar.close()
    return Prepared(job, model, tokenizer, data, layout.global_batch_size)


@click.command("prepare", cls=SettingsCommand)
@json_option
def prepare_command(flags: Flags, extra_args: list[str], as_json: bool) -> None:
    """Tokenise a launch's data beforehand, and report on it."""
    prepared = _prepare(flags, extra_args)
    report = data_report(prepared.job.batch, prepared.data, prepared.tokenizer, prepared.rows_per_update)
    print_json(report) if as_json else click.echo(format_report(report))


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
    prepared = _prepare(flags, extra_args)
    advice = advise_lr(
        prepared.job.batch,
        prepared.model,
        prepared.data.train,
        prepared.rows_per_update,
        base_lr,
        mistral_or_gemma,
    )
    for text in advice.warnings:
        warn(text)
    if as_json:
        print_json(advice)
        return
    divided = f" / {advice.divisor}, for Mistral and Gemma" * (advice.divisor > 1)
    click.echo(
        f"lr {advice.lr:.3e} = {base_lr:g} x "
        f"sqrt({advice.target_tokens_per_update:,.0f} / {BASE_TOKENS:,}){divided}\n"
        f"An update has {advice.tokens_per_update:,} tokens, of which {advice.valid_ratio:.1%} are targets "
        f"(counted on {advice.rows_counted:,} of the run's {advice.rows:,} rows).\n"
        "This is a rule of thumb, from LLaMA at 7B to 13B."
    )
