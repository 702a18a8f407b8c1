"""Preparing a launch's data beforehand."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from launcher.api.planning import model_of, plan_for_advice
from launcher.config.layers import Flags, resolve
from launcher.config.locate import DATASET, missing_config
from launcher.config.model import ModelSpec
from launcher.config.parallel import ParallelDims, batch_layout
from launcher.config.training import BatchSettings
from launcher.data.config import DataConfig
from launcher.data.mistakes import likely_mistakes, short_run_warnings
from launcher.data.prepare import prepare_data
from launcher.data.run_data import RunData
from launcher.data.tokenizers.base import Tokenizer, load_tokenizer
from launcher.data.tokenizers.locate import choose_tokenizer
from launcher.launch.warnings import run_length_slips

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedLaunch:
    """What a report on the data, or advice on the learning rate, is made from."""

    batch: BatchSettings
    global_batch_size: int
    model: ModelSpec
    tokenizer: Tokenizer
    data: RunData
    is_lora: bool


def prepare_launch(flags: Flags, extra_args: Sequence[str], on_progress: Callable[[float], None]) -> PreparedLaunch:
    """Fills the token cache as the launch would. `on_progress` gets the share that is done."""
    requested = resolve(flags, extra_args)
    plan = plan_for_advice(requested)
    job = plan.job
    if not job.data.data and not os.path.isfile(job.data.dataset_config):
        raise missing_config(DATASET, requested.text("dataset_config"))
    dims = ParallelDims.of(job.parallel, plan.topology.world_size)
    layout = batch_layout(job.batch, dims, plan.start.stored_batch if plan.start else None)
    for text in requested.warnings:
        logger.warning(text)
    name = choose_tokenizer(job.model.tokenizer_path, model_of(plan).vocab_size)
    tokenizer = load_tokenizer(name, job.model.trust_remote_code, job.model.chat_template)
    model = model_of(plan)  # Loading a hub model's tokenizer has fetched its config.
    resumed = plan.start.data_position if plan.start else None
    rows_per_step = layout.global_batch_size
    config = DataConfig.of(job, model.vocab_size, resumed, model.is_encoder_decoder, rows_per_step=rows_per_step)
    data = prepare_data(config, tokenizer, on_progress)
    too_short = short_run_warnings(data, job.batch, job.schedule, layout.global_batch_size)
    for text in (*data.warnings, *likely_mistakes(data), *(list(too_short) or run_length_slips(job, plan.start))):
        logger.warning(text)
    return PreparedLaunch(job.batch, layout.global_batch_size, model, tokenizer, data, bool(job.lora.lora_r))
