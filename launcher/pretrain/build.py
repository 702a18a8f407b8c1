"""From the entry point's arguments to a trainer that is ready for its next update."""

import dataclasses
import functools
import os
from pathlib import Path

import torch
from torch.distributed.fsdp import FSDPModule

from launcher import progress
from launcher.config.job import TrainJob
from launcher.config.model import ModelSpec, check_same_shape, load_model_spec
from launcher.config.parallel import BatchLayout, ParallelDims, batch_layout
from launcher.console import ProgressBar, say
from launcher.data.prepare import DataConfig, RunData, prepare_data
from launcher.data.report import data_report, format_report, losses_in_brief
from launcher.data.tokenizers.base import Tokenizer, load_tokenizer
from launcher.data.tokenizers.locate import check_vocabulary, choose_tokenizer
from launcher.errors import InputError
from launcher.pretrain.checkpoint.hf_files import model_assets
from launcher.pretrain.checkpoint.load import restore, verified_start
from launcher.pretrain.checkpoint.save import Saver
from launcher.pretrain.distributed.context import World, choose_device, join_world
from launcher.pretrain.distributed.parallelize import materialise, speed_up
from launcher.pretrain.metrics.logger import Journal
from launcher.pretrain.model import build as architecture
from launcher.pretrain.model.fm9g import old_step
from launcher.pretrain.model.probe import probe
from launcher.pretrain.model.weights import open_weights
from launcher.pretrain.network import Isolation, Network
from launcher.pretrain.optim.adamw import Optimizer
from launcher.pretrain.trainer import FIRST_LOSS_SCALE, Trainer
from launcher.runs.manifest import LaunchManifest, TrainState
from launcher.runs.resume import Start, changes_since
from launcher.sizing.learning_rate import advise_lr
from launcher.sizing.policy import resolve_offload, resolve_precision


def run(job: TrainJob) -> None:
    if trainer := set_up(job):
        trainer.run()


def set_up(job: TrainJob) -> Trainer | None:
    """None if there is only the data to report on."""
    if job.parallel.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    world = join_world(job, choose_device())
    folder = Path(job.paths.save) if job.checkpoint.save else None
    start = verified_start(job, folder, world)
    layout = batch_layout(job.batch, ParallelDims.of(job.parallel, world.size), start.stored_batch)
    config = architecture.load_config(load_model_spec(job.model.config_path), job)
    spec = load_model_spec(job.model.config_path)  # Again: a hub model's config is on this machine only now.
    vocabulary = config.get_text_config().vocab_size
    tokenizer_name = choose_tokenizer(job.model.tokenizer_path, vocabulary, job.paths.vocab)
    tokenizer = load_tokenizer(tokenizer_name, job.model.trust_remote_code)
    check_vocabulary(tokenizer_name, tokenizer.size, vocabulary)
    if spec.fm9g or os.path.isfile(spec.name):
        architecture.adopt_special_tokens(config, tokenizer)
    if start.checkpoint and job.model.strict_state_dict:
        check_same_shape(start.checkpoint.manifest.model, spec.config, start.checkpoint.path)
    model = architecture.build_skeleton(spec, config, job)
    if getattr(config, "router_aux_loss_coef", 0):
        world.say("warning: router_aux_loss_coef is not applied, so nothing keeps the experts' loads even.")
    data = _shared_data(DataConfig.of(job), tokenizer, world)
    if job.data.only_run_dataloader:
        if world.is_main:
            say(format_report(data_report(job.batch, data, tokenizer, layout.global_batch_size)), to_stdout=True)
        return None

    precision = resolve_precision(job.parallel, spec, world.on_gpu)
    network = build_network(model, spec, job, world, precision, start.weights)
    optimizer = Optimizer(model, spec.fm9g, job, world)
    if start.checkpoint:
        restore(start, architecture.stored_tensors(model), optimizer.state(), job.model.strict_state_dict, world)
    if network.isolation is Isolation.UNPACKED and job.data.packing:
        world.say(f"warning: packed documents would see each other in {config.model_type}, so each gets its own row.")
        data = _shared_data(DataConfig.of(job).unpacked(), tokenizer, world)
    speed_up(network, precision, job.parallel.use_checkpoint, layout.batch_size if job.parallel.compile else None)

    state = _first_state(job, start, data, precision)
    optimizer.set_step(state.adam_step)
    lr = _peak_rate(job, spec, start, data, layout, world)
    for line in losses_in_brief(data) + _about_start(job, start):
        world.say(line)
    manifest = LaunchManifest(
        history=start.lineage,
        points=start.points,
        settings=job.to_values(),
        model=spec.config,
        data=data.fingerprint,
        precision=precision,
        lr=lr,
        world_size=world.size,
        global_batch_size=layout.global_batch_size,
    )
    assets = functools.cache(lambda: model_assets(model, spec.name, tokenizer, precision))
    saver = Saver(world, folder, job, assets) if folder else None
    journal = Journal(world, model, Path(job.paths.log_dir), job.paths.tensorboard, state.step)
    return Trainer(job, network, optimizer, data, layout, state, start, manifest, saver, journal)


def build_network(
    model: architecture.Model,
    spec: ModelSpec,
    job: TrainJob,
    world: World,
    precision: str,
    weights: str = "",
) -> Network:
    parameters = sum(parameter.numel() for parameter in model.parameters())
    memory = torch.cuda.get_device_properties(world.device).total_memory if world.on_gpu else None
    offload = any(world.gather(resolve_offload(job.parallel, parameters, world.dims, memory)))
    if precision == "bf16" and world.on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise InputError(f"{torch.cuda.get_device_name()} has no bf16 arithmetic.", "Pass --precision fp16.")
    network = Network(model, world, job.batch.max_length, flash=job.parallel.flash != "none")
    pretrained = open_weights(weights, model, job, world.say) if weights else {}
    materialise(network, spec.fm9g, pretrained, job.seed, precision, offload)
    probe(network, full_precision=precision == "fp32")
    if isinstance(network, FSDPModule):
        network.reshard()  # Without a backward pass, the outermost parameters stay gathered.
    network.offloaded = offload
    world.say(f"Model: {model.config.model_type}, {parameters:,} parameters, {precision}{', offloaded' * offload}")
    return network


def _shared_data(config: DataConfig, tokenizer: Tokenizer, world: World) -> RunData:
    """The first rank of each node tokenises, on all of its cores; the rest wait on a group with no real timeout."""
    bar = ProgressBar(plain=world.is_main)

    def show(share: float) -> None:
        progress.report(phase=progress.PREPARING, prepared=share)
        bar.show("preparing", share, 1)

    def prepare() -> RunData:
        return prepare_data(config, tokenizer, show)

    try:
        own = [prepare()] if world.local_rank == 0 else []
    finally:
        bar.close()
    world.gather(None)
    data = own[0] if own else prepare()
    if len(set(world.gather(data.fingerprint))) > 1:
        raise InputError("The nodes read different data under the same paths.", "Put the data on a shared file system.")
    progress.report(phase=progress.STARTING)
    return data


def _first_state(job: TrainJob, start: Start, data: RunData, precision: str) -> TrainState:
    fresh = TrainState(loss_scale=FIRST_LOSS_SCALE if precision == "fp16" else 1.0)
    if not (stored := start.stored):
        step = old_step(Path(start.weights)) if start.keeps_step else 0
        return dataclasses.replace(fresh, step=step, schedule_start=step)
    state = dataclasses.replace(stored.state)
    if not start.is_own or stored.settings["resume_no_optimze"] != job.schedule.resume_no_optimze:
        state.schedule_start = state.step
    if not start.keeps_optimizer:
        state.adam_step = 0
    if stored.precision != precision:
        state.loss_scale = fresh.loss_scale
    if start.keeps_data and stored.data != data.fingerprint and not job.checkpoint.restart_data:
        raise InputError(
            f"The data has changed since step {state.step} was saved: its records, weights, seed or max_length.",
            "Restore it; or pass --restart_data True to go on from the new data's first row.",
        )
    if not start.keeps_data or stored.data != data.fingerprint:
        state.rows = 0
    return state


def _peak_rate(job: TrainJob, spec: ModelSpec, start: Start, data: RunData, layout: BatchLayout, world: World) -> float:
    if job.schedule.lr != "auto":
        return job.schedule.lr
    if (
        start.stored
        and start.stored.settings["lr"] == "auto"
        and start.stored.global_batch_size == layout.global_batch_size
    ):
        return float(start.stored.lr)
    advice = world.from_main(lambda: advise_lr(job.batch, spec, data.train, layout.global_batch_size))
    for line in [
        f"lr auto: {advice.lr:.3e}, a rule of thumb",
        *(f"warning: {text}" for text in advice.warnings),
    ]:
        world.say(line)
    return float(advice.lr)


def _about_start(job: TrainJob, start: Start) -> list[str]:
    """The launcher has shown the changes already. The start is said again, since it may differ after a restart."""
    changes = changes_since(start.stored, job) if start.stored and progress.CONTROL_VARIABLE not in os.environ else []
    return [*start.notes, start.describe(), *(f"Changed: {change}" for change in changes)]
