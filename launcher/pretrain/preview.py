"""A look at a model's split, and at a LoRA's base and adapter, before the launch is queued, with JSON in and out."""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch

from launcher.config.job import JobPaths, TrainJob
from launcher.config.locate import is_hub_name
from launcher.config.lora import choose_layers
from launcher.config.model import load_model_spec
from launcher.config.model_folder import WEIGHT_NAMES, local_file
from launcher.errors import InputError
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.suitability import check_can_be_split
from launcher.pretrain.lora.layers import layers_of
from launcher.pretrain.model.build import build_meta_model, load_config
from launcher.pretrain.starting_weights import starting_weights
from launcher.runs.resume import choose_start
from launcher.runs.tool_calls import ModelPreviewRequest, Preview


def preview(request: ModelPreviewRequest) -> Preview:
    job = TrainJob.from_values(request.settings, JobPaths(save=request.checkpoints))
    name, trust_remote_code = job.model.config_path, job.model.trust_remote_code
    try:
        config = load_config(load_model_spec(name), job.batch.max_length, trust_remote_code)
    except InputError as error:  # The job's nodes may have a network that this machine lacks.
        return Preview(warnings=[f"The model was not looked at. {error.message}"])
    try:
        spec = load_model_spec(name)
        model = build_meta_model(spec, config, job.seed, trust_remote_code)
        check_can_be_split(model, job, request.world_size)
        if job.lora.lora_r:
            choose_layers(job.lora.lora_layer, layers_of(model))
        if request.has_adapter and not _needs_download(spec.name):
            folder = Path(job.paths.save) if job.checkpoint.save else None
            start = choose_start(job.checkpoint, job.model.pretrained_model, folder)
            starting_weights(start, job, model, DistributedContext(torch.device("cpu")))
    except InputError as error:
        return Preview(refusal=error.message, hint=error.hint)
    return Preview()


def _needs_download(name: str) -> bool:
    """That is the job's to make."""
    return is_hub_name(name) and not os.path.exists(name) and not any(local_file(name, one) for one in WEIGHT_NAMES)


def main() -> None:
    with contextlib.redirect_stdout(sys.stderr):  # A model's own code may print.
        result = preview(ModelPreviewRequest.model_validate(json.load(sys.stdin)))
    print(json.dumps(result.to_json()))
