"""From a TrainJob to a trainer that is ready for its next step. Each part is given only the settings that it needs."""

import functools
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import PreTrainedModel

from launcher import console, progress
from launcher.config.job import TrainJob
from launcher.config.model import ModelSpec, load_model_spec
from launcher.config.parallel import BatchLayout, batch_layout
from launcher.config.training import Precision
from launcher.data.config import DataConfig
from launcher.data.history import history_of, origin_of
from launcher.data.mistakes import likely_mistakes, short_run_warnings
from launcher.data.prepare import check_position
from launcher.data.report import data_report, format_report, losses_in_brief
from launcher.data.run_data import RunData
from launcher.data.tokenizers.base import Tokenizer, load_tokenizer
from launcher.data.tokenizers.locate import choose_tokenizer
from launcher.errors import InputError
from launcher.pretrain.checkpoint.checkpointer import Checkpointer
from launcher.pretrain.checkpoint.hf_files import make_hf_files
from launcher.pretrain.checkpoint.load import load_checkpoint, verified_start
from launcher.pretrain.dataloader import DataLoader
from launcher.pretrain.distributed.context import DistributedContext, init_distributed
from launcher.pretrain.distributed.numa import bind_near_gpu
from launcher.pretrain.distributed.parallel_model import ParallelModel
from launcher.pretrain.distributed.parallelize import parallelize
from launcher.pretrain.distributed.shared_data import prepare_shared_data
from launcher.pretrain.distributed.suitability import check_can_be_split
from launcher.pretrain.divergence.guard import DivergenceGuard
from launcher.pretrain.evaluator import Evaluator
from launcher.pretrain.initial_state import initial_state, initial_step
from launcher.pretrain.lora.layers import Lora, count_trained, describe_lora
from launcher.pretrain.lora.trial import try_lora
from launcher.pretrain.metrics.logger import MetricsLogger
from launcher.pretrain.metrics.memory import MemoryMonitor
from launcher.pretrain.metrics.sources import SourceCounter
from launcher.pretrain.metrics.stragglers import StragglerDetector
from launcher.pretrain.model.build import build_meta_model, load_config, recipe_for
from launcher.pretrain.model.positions import extend_positions, with_fitting_default
from launcher.pretrain.model.probe import probe
from launcher.pretrain.model.routing import Routing, aux_loss_coefficient
from launcher.pretrain.model.structure import count_parameters
from launcher.pretrain.model.traits import Isolation
from launcher.pretrain.optim.base import Optimizer
from launcher.pretrain.optim.build import build_optimizer
from launcher.pretrain.optim.lr_schedule import LRSchedule
from launcher.pretrain.optim.scaler import LossScaler
from launcher.pretrain.run_length import RunLength
from launcher.pretrain.speed.applying import apply_choices
from launcher.pretrain.speed.choosing import SpeedChooser
from launcher.pretrain.starting_weights import StartingWeights, starting_weights
from launcher.pretrain.trainer import Trainer
from launcher.runs.manifest import LaunchManifest
from launcher.runs.resume import Start, changes_since, check_same_optimizer
from launcher.sizing.compatibility import check_float8_is_installed, check_kind_of_model, check_speed_settings
from launcher.sizing.fit import known_shape
from launcher.sizing.learning_rate import advise_lr
from launcher.sizing.policy import resolve_offload, resolve_precision, state_bytes
from launcher.sizing.same_shape import check_same_shape

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Launch:
    """A job, with what it comes to on these ranks. All of it is known before any weight has memory."""

    job: TrainJob
    context: DistributedContext
    start: Start
    layout: BatchLayout
    spec: ModelSpec
    tokenizer: Tokenizer
    precision: Precision


def build_trainer(job: TrainJob) -> Trainer | None:
    """Every rank calls this. None under only_run_dataloader, which prints a report on the data instead."""
    launch, hf_model = _resolve(job)
    job, context = launch.job, launch.context
    # The data comes before the weights: its errors are the likelier, and show sooner.
    vocabulary = hf_model.config.get_text_config().vocab_size
    rows_per_step = launch.layout.global_batch_size
    data_config = DataConfig.of(
        job,
        vocabulary,
        launch.start.data_position,
        hf_model.config.is_encoder_decoder,
        first_step=initial_step(launch.start),
        rows_per_step=rows_per_step,
    )
    data = prepare_shared_data(data_config, launch.tokenizer, context)
    if job.data.only_run_dataloader:
        _print_data_report(launch, data)
        return None

    bind_near_gpu(context)
    weights = starting_weights(launch.start, job, hf_model, context)
    chooser = _speed_chooser(launch, hf_model, weights.lora, data)
    choices = chooser.choose()
    model = _build_model(launch, hf_model, weights, chooser.offload, choices.keeps_weights)
    traits = probe(model, job.batch.max_length, in_fp32=launch.precision == "fp32")
    if traits.isolation is Isolation.UNPACKED and data_config.data.packing:
        model_type = hf_model.config.model_type
        logger.warning(f"packed documents would see each other in {model_type}, so each gets its own row.")
        data_config = data_config.unpacked()
        data = prepare_shared_data(data_config, launch.tokenizer, context)
    _describe_routing(hf_model, traits.routing)

    check_position(data, data_config)
    state = initial_state(launch.start, job.schedule, launch.precision, rows_per_step, data)
    # Before the optimizer has its memory, which leaves room for the checks.
    speed = apply_choices(replace(chooser, rows=data.train), choices, model, traits)
    objective = speed.objective
    optimizer = build_optimizer(
        model, job.optimizer, recipe_for(launch.spec), state.adam_step, speed.compiles_optimizer
    )
    if weights.checkpoint:
        optimizer_state = optimizer.state_dict() if launch.start.keeps_optimizer else {}
        load_checkpoint(weights.checkpoint, model.saved_weights(), optimizer_state, job.model.strict_state_dict)
    if weights.lora and not launch.start.is_own:
        try_lora(objective, weights.lora, data.train, launch.tokenizer, job.lora.lora_layer)

    length = RunLength.of(job.batch, data.train.length, rows_per_step, state)
    peak_lr = _peak_lr(launch, data)
    _describe_start(launch, data)
    workload = chooser.workload(chooser.known_shape, speed.choices) if chooser.known_shape else None
    metrics = MetricsLogger(
        model,
        job.logging,
        job.paths,
        optimizer=optimizer,
        memory=MemoryMonitor(context, workload),
        stragglers=StragglerDetector(context, objective.stopwatch),
        sources=SourceCounter(data.train, state),
        first_step=state.step,
        total_steps=length.expected_steps,
    )
    evaluator = Evaluator(objective, data.evaluation, launch.layout.batch_size, job.data) if data.evaluation else None
    dataloader = DataLoader(data.train, objective.collator, launch.layout, job.data)
    manifest = _manifest(launch, data, data_config, peak_lr, model.lora)
    checkpointer = _build_checkpointer(launch, model, optimizer, data, manifest, metrics)
    return Trainer(
        model=model,
        objective=objective,
        dataloader=dataloader,
        optimizer=optimizer,
        lr_schedule=LRSchedule(job.schedule, peak_lr, length.schedule_steps, rewarm_from=state.schedule_start),
        scaler=LossScaler(state, launch.precision),
        metrics=metrics,
        evaluator=evaluator,
        checkpointer=checkpointer,
        guard=DivergenceGuard(job.checkpoint.on_divergence, state, objective, dataloader, checkpointer, metrics),
        speed=speed,
        state=state,
        length=length,
        settings=job.optimizer,
        seed=job.seed,
        eval_iters=job.evaluation.eval_iters,
        ignore_cuda_oom=job.parallel.ignore_cuda_oom,
    )


def _resolve(job: TrainJob) -> tuple[_Launch, PreTrainedModel]:
    """Joins the other ranks, and settles what the job leaves open. The model is still on the meta device."""
    if job.parallel.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is not deterministic without it.
        torch.use_deterministic_algorithms(True)
    context = init_distributed(job.parallel)
    start = verified_start(job.checkpoint, job.model.pretrained_model, _checkpoint_folder(job), context)
    check_same_optimizer(start, job)
    layout = batch_layout(job.batch, context.dims, start.stored_batch)

    trust_remote_code = job.model.trust_remote_code
    config = load_config(load_model_spec(job.model.config_path), job.batch.max_length, trust_remote_code)
    spec = load_model_spec(job.model.config_path)  # Again: a hub model's config is on this machine only now.
    job = with_fitting_default(job, config)
    check_kind_of_model(job, config.to_dict(), config.is_encoder_decoder, context.world_size)
    extend_positions(spec, config, job.batch.max_length, trust_remote_code)
    vocabulary = config.get_text_config().vocab_size
    tokenizer_name = choose_tokenizer(job.model.tokenizer_path, vocabulary, job.paths.vocab)
    tokenizer = load_tokenizer(tokenizer_name, trust_remote_code, job.model.chat_template)
    if spec.fm9g or os.path.isfile(spec.name):
        # A bare config does not know its tokenizer. With these, the export knows when to stop generating.
        config.bos_token_id = tokenizer.bos
        config.eos_token_id = tokenizer.eos
        if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
            config.decoder_start_token_id = config.pad_token_id
    if start.checkpoint and job.model.strict_state_dict:
        check_same_shape(start.checkpoint.manifest.model, spec.config, start.checkpoint.path)
    hf_model = build_meta_model(spec, config, job.seed, trust_remote_code)
    check_can_be_split(hf_model, job, context.world_size)

    launch = _Launch(
        job=job,
        context=context,
        start=start,
        layout=layout,
        spec=spec,
        tokenizer=tokenizer,
        precision=resolve_precision(job.parallel, spec, context.on_gpu),
    )
    return launch, hf_model


def _checkpoint_folder(job: TrainJob) -> Path | None:
    return Path(job.paths.save) if job.checkpoint.save else None


def _agree_on_offload(launch: _Launch, hf_model: PreTrainedModel, lora: Lora | None) -> bool:
    """The ranks' GPUs may differ, and all have to do as the smallest does."""
    context, parameters = launch.context, count_parameters(hf_model)
    trained, frozen = (count_trained(hf_model, lora.adapter), parameters) if lora else (parameters, 0)
    state = state_bytes(trained, frozen, launch.precision)
    gpu_bytes = torch.cuda.get_device_properties(context.device).total_memory if context.on_gpu else None
    return any(context.all_gather(resolve_offload(launch.job.parallel, state, context.dims, gpu_bytes)))


def _print_data_report(launch: _Launch, data: RunData) -> None:
    if launch.context.is_main:
        report = data_report(launch.job.batch, data, launch.tokenizer, launch.layout.global_batch_size)
        logging.getLogger(console.STDOUT_LOGGER).info(format_report(report))


def _speed_chooser(launch: _Launch, hf_model: PreTrainedModel, lora: Lora | None, data: RunData) -> SpeedChooser:
    context = launch.context
    capability = min(context.all_gather(torch.cuda.get_device_capability())) if context.on_gpu else None
    check_speed_settings(launch.job.parallel, launch.precision, context.on_gpu, capability)
    check_float8_is_installed(launch.job.parallel)
    return SpeedChooser(
        job=launch.job,
        context=context,
        start=launch.start,
        layout=launch.layout,
        precision=launch.precision,
        offload=_agree_on_offload(launch, hf_model, lora),
        model=hf_model,
        parameters=count_parameters(hf_model),
        adapter=lora.adapter if lora else None,
        known_shape=known_shape(launch.spec, launch.job.batch),
        rows=data.train,
    )


def _build_model(
    launch: _Launch, hf_model: PreTrainedModel, weights: StartingWeights, offload: bool, keeps_weights: bool
) -> ParallelModel:
    """With new or pretrained weights. Those of a checkpoint are loaded over them later."""
    context = launch.context
    if launch.precision == "bf16" and context.on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise InputError(f"{torch.cuda.get_device_name()} has no bf16 arithmetic.", "Pass --precision fp16.")
    description = f"Model: {hf_model.config.model_type}, {count_parameters(hf_model):,} parameters, {launch.precision}"
    logger.info(f"{description}, offloaded" if offload else description)
    if weights.lora:
        logger.info(describe_lora(hf_model, weights.lora.adapter))
    return parallelize(
        hf_model,
        context,
        recipe=recipe_for(launch.spec),
        pretrained=weights.tensors,
        seed=launch.job.seed,
        precision=launch.precision,
        offload=offload,
        keeps_weights=keeps_weights,
        lora=weights.lora,
    )


def _describe_routing(hf_model: PreTrainedModel, routing: Routing | None) -> None:
    if routing and routing.coefficient:
        logger.info(f"Experts: {routing.top_k} of {routing.experts}; aux_loss counts {routing.coefficient:g} times")
    elif aux_loss_coefficient(hf_model.config):
        logger.warning("the config's auxiliary loss is not applied, since this model's routers cannot be read here.")
    elif Routing.of(hf_model.config):
        logger.warning("the config has no router_aux_loss_coef, so no loss is added to keep the experts' loads even.")


def _peak_lr(launch: _Launch, data: RunData) -> float:
    job = launch.job
    if job.schedule.lr != "auto":
        return job.schedule.lr
    rows = launch.layout.global_batch_size
    stored = launch.start.stored
    if stored and stored.settings["lr"] == "auto" and stored.global_batch_size == rows:
        return stored.lr  # The advice depends on the run's length, and a longer run must not change its rate.
    is_lora = bool(job.lora.lora_r)
    advice = launch.context.run_on_main(lambda: advise_lr(job.batch, launch.spec, data.train, rows, is_lora=is_lora))
    logger.info(f"lr auto: {advice.lr:.3e}, a rule of thumb")
    for warning in advice.warnings:
        logger.warning(warning)
    return advice.lr


def _describe_start(launch: _Launch, data: RunData) -> None:
    """The launcher has said where the run starts too, but after a restart that may be elsewhere."""
    start = launch.start
    for line in [*losses_in_brief(data), *start.notes, start.describe()]:
        logger.info(line)
    if launch.context.is_main:
        job, rows_per_step = launch.job, launch.layout.global_batch_size
        too_short = short_run_warnings(data, job.batch, job.schedule, rows_per_step)
        for warning in (*data.warnings, *likely_mistakes(data), *too_short):
            logger.warning(warning)
    is_supervised = progress.CONTROL_VARIABLE in os.environ
    if start.stored and not is_supervised:  # Otherwise the launcher has shown them.
        for change in changes_since(start.stored, launch.job):
            logger.info(f"Changed: {change}")


def _manifest(launch: _Launch, data: RunData, config: DataConfig, peak_lr: float, lora: Lora | None) -> LaunchManifest:
    return LaunchManifest(
        history=launch.start.lineage,
        first_history=launch.start.first_lineage(Path(launch.job.paths.save)),
        points=launch.start.points,
        settings=launch.job.to_values(),
        model=launch.spec.config,
        data=origin_of(data, config),
        data_rules=data.rules,
        data_history=history_of(data, config),
        row_indexes=tuple(os.path.relpath(prefix, launch.job.paths.save) for prefix in data.row_indexes),
        precision=launch.precision,
        lr=peak_lr,
        world_size=launch.context.world_size,
        global_batch_size=launch.layout.global_batch_size,
        adapter=lora.adapter if lora else None,
        base=lora.base if lora else None,
    )


def _build_checkpointer(
    launch: _Launch,
    model: ParallelModel,
    optimizer: Optimizer,
    data: RunData,
    manifest: LaunchManifest,
    metrics: MetricsLogger,
) -> Checkpointer | None:
    folder = _checkpoint_folder(launch.job)
    if not folder:
        return None
    hf_files = functools.partial(
        make_hf_files,
        model.hf_model,
        launch.spec.name,
        launch.tokenizer,
        launch.precision,
        data.end_ids,
        launch.start.checkpoint,
    )
    return Checkpointer(
        folder,
        launch.job.checkpoint,
        model=model,
        optimizer=optimizer,
        hf_files=hf_files,
        precision=launch.precision,
        start=launch.start,
        manifest=manifest,
        readable_from=data.train.readable_from,
        log_event=metrics.log_event,
    )
