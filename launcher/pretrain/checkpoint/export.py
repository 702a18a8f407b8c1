"""Getting a model out: safetensors that plain transformers opens, or the old trainer's `.pt`."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from launcher import progress
from launcher.config.fm9g.model import Fm9gConfig
from launcher.errors import InputError, LaunchError
from launcher.pretrain.checkpoint.hf_files import write_assets
from launcher.pretrain.checkpoint.load import content_damage, read_tensors, stored_shapes, with_prefix
from launcher.pretrain.checkpoint.save import writing
from launcher.pretrain.distributed.context import World
from launcher.pretrain.distributed.parallelize import DTYPES
from launcher.pretrain.model.fm9g import to_fm9g
from launcher.pretrain.model.weights import Shapes
from launcher.runs.checkpoints import Checkpoint, commit, unfinished_folder
from launcher.runs.manifest import ExportMark
from launcher.sizing.shape import shape_of
from launcher.storage import Json, replacing

FILE_PARAMETERS = 2**30
Group = dict[str, Tensor]


def export_live(
    weights: Group, assets: dict[str, bytes], target: Path, precision: str, mark: ExportMark, world: World
) -> None:
    """Every rank calls this; rank 0 holds one file's worth of whole tensors at a time."""

    def whole(tensor: Tensor) -> Tensor:
        tensor = tensor.to(world.device, DTYPES[precision] if tensor.is_floating_point() else None)
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        progress.report(phase=progress.SAVING)
        return tensor.cpu() if world.is_main else torch.empty(0)

    names = _file_groups({name: tuple(tensor.shape) for name, tensor in weights.items()})
    groups = ({name: whole(weights[name]) for name in group} for group in names)
    if world.is_main:
        _write_model(groups, names, assets, target, mark)
    else:
        for _ in groups:
            pass
    world.gather(None)


def export_checkpoint(checkpoint: Checkpoint, target: Path, format: str, precision: str | None) -> None:
    if problem := content_damage(checkpoint):
        raise LaunchError(f"{checkpoint.path} is damaged: {problem}.", "Export another --step.")
    precision = precision or checkpoint.manifest.precision
    shapes = stored_shapes(checkpoint)
    names = _file_groups(shapes)

    def read(group: list[str]) -> Group:
        tensors = {name: torch.empty(shapes[name], dtype=DTYPES[str(precision)]) for name in group}
        read_tensors(checkpoint, with_prefix(tensors))
        return tensors

    files = [name for name in checkpoint.manifest.files if not name.endswith((".distcp", ".metadata"))]
    assets = {name: (checkpoint.path / name).read_bytes() for name in files}
    config = json.loads(assets["config.json"]) | {"dtype": str(DTYPES[str(precision)]).removeprefix("torch.")}
    mark = ExportMark(step=checkpoint.step, sequence=checkpoint.sequence)
    if format == "fm9g":
        _write_fm9g(map(read, names), _fm9g_config(config), assets, target, mark)
    else:
        _write_model(map(read, names), names, assets | {"config.json": _dumps(config)}, target, mark)


def _dumps(content: Json) -> bytes:
    return json.dumps(content, indent=2).encode()


def _file_groups(shapes: Shapes) -> list[list[str]]:
    groups: list[list[str]] = []
    held = FILE_PARAMETERS
    for name, shape in shapes.items():
        if (held := held + math.prod(shape)) > FILE_PARAMETERS:
            groups.append([])
            held = math.prod(shape)
        groups[-1].append(name)
    return groups


def _begin(target: Path, assets: dict[str, bytes]) -> Path:
    folder = unfinished_folder(target)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_assets(assets, folder)
    return folder


def _write_model(
    groups: Iterator[Group], names: list[list[str]], assets: dict[str, bytes], target: Path, mark: ExportMark
) -> None:
    count, total = len(names), 0
    files = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else ["model.safetensors"]
    )
    with writing(target):
        folder = _begin(target, assets)
        for file, group in zip(files, groups, strict=True):
            try:
                safetensors.torch.save_file(
                    {k: v.contiguous() for k, v in group.items()}, folder / file, {"format": "pt"}
                )
            except safetensors.SafetensorError as error:
                raise OSError(str(error)) from None
            # safetensors makes its files private, whatever the umask.
            shutil.copymode(folder / "config.json", folder / file)
            with (folder / file).open("rb") as written:
                os.fsync(written.fileno())
            total += sum(tensor.nbytes for tensor in group.values())
        if count > 1:
            where = {name: file for file, group_names in zip(files, names, strict=True) for name in group_names}
            index = {"metadata": {"total_size": total}, "weight_map": where}
            write_assets({"model.safetensors.index.json": _dumps(index)}, folder)
        commit(target, mark)


def _fm9g_config(config: Json) -> Json:
    dtype = {"bfloat16": "bf16", "float16": "fp16"}.get(config["dtype"], "float32")
    if "fm9g" in config:
        return dict(config["fm9g"], dtype=dtype)
    shape, rope = shape_of(config), config.get("rope_parameters") or {}
    is_plain = config["model_type"] in ("llama", "qwen2") and rope.get("rope_type") == "default"
    if not shape or not is_plain or config.get("attention_bias") or config.get("mlp_bias"):
        raise InputError(f"FM9G has no model with the maths of this {config['model_type']}.", "Use --format hf.")
    model = Fm9gConfig.model_construct(
        vocab_size=shape.vocabulary,
        dim_model=shape.width,
        dim_ff=shape.ffn,
        dim_head=shape.head_dim,
        num_layers=shape.layers,
        num_heads=shape.heads,
        num_kv_heads=shape.kv_heads,
        tie_lm_head=shape.tied,
        qkv_bias=config["model_type"] == "qwen2",
        eps=config["rms_norm_eps"],
        base=rope["rope_theta"],
        activate_fn=config["hidden_act"],
    )
    return dict(model, dtype=dtype)


def _write_fm9g(
    groups: Iterator[Group], config: Json, assets: dict[str, bytes], target: Path, mark: ExportMark
) -> None:
    tensors = {to_fm9g(name): tensor for group in groups for name, tensor in group.items() if "o_proj.bias" not in name}
    with writing(target):
        folder = _begin(target, assets | {"config.json": _dumps(config)})
        with replacing(folder / f"fm9g_live_checkpoint-{mark.step}.pt") as file:
            torch.save(tensors, file)
        commit(target, mark)
