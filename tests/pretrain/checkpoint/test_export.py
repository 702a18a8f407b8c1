import errno
import functools
import json
import os
import weakref
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from launcher.errors import InputError, LaunchError
from launcher.pretrain.checkpoint import export_files
from launcher.pretrain.checkpoint.pt_file import STORAGE_TYPES, write_pt
from launcher.pretrain.checkpoint.safetensors_file import DTYPE_NAMES, SafetensorsFile
from launcher.pretrain.model.tensor_files import LazyTensor
from launcher.runs.integrity import checksum_damage
from launcher.runs.manifest import ExportMark
from tests.pretrain.helpers import (
    SMALL,
    export,
)
from tests.pretrain.model.comparison import assert_same_tensors
from tests.pretrain.ranks import call_on_ranks, on_ranks, train_as_rank
from tests.support.training import entry_args, paths, train


def test_a_large_export_is_split_into_files(monkeypatch):
    train("whole", train_iters=4)
    monkeypatch.setattr("launcher.pretrain.checkpoint.export_files.MAX_FILE_PARAMETERS", 10_000)
    train(train_iters=4, save_iters=2)
    split = export(step=4)
    whole = AutoModelForCausalLM.from_pretrained(paths("whole").final)
    for folder in (split, paths().final):
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert len(set(index["weight_map"].values())) > 2
        assert index["metadata"]["total_size"] == 4 * whole.num_parameters()
        parts = AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(parts.state_dict(), whole.state_dict(), atol=0, rtol=0)
    earlier = AutoModelForCausalLM.from_pretrained(export(step=2))
    assert not torch.equal(earlier.lm_head.weight, whole.lm_head.weight)


def test_a_model_with_other_maths_is_not_exported_as_fm9g():
    train(model={"model_type": "gpt2", **SMALL}, train_iters=1)
    with pytest.raises(InputError, match="FM9G has no model with the maths of this gpt2"):
        export(format="fm9g")


def test_a_file_that_is_written_in_parts_has_the_librarys_own_bytes():
    tensors = {f"{number}.é": (torch.randn(3, number) * 9).to(dtype) for number, dtype in enumerate(DTYPE_NAMES)}
    tensors |= {"transposed": torch.randn(2, 5).T, "scalar": torch.tensor(2.0)}
    file = SafetensorsFile(Path("ours"), {name: tensor.to("meta") for name, tensor in tensors.items()})
    for name, tensor in tensors.items():
        file.write({name: tensor})
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    assert Path("ours").read_bytes() == safetensors.torch.save(contiguous, {"format": "pt"})


@pytest.mark.parametrize("dtype", STORAGE_TYPES)
def test_a_pt_file_is_written_a_tensor_at_a_time_and_torch_opens_it(dtype):
    tensors = {f"{number}.é": torch.randn(3, number) for number in range(12)}
    tensors |= {"transposed": torch.randn(2, 5).T, "scalar": torch.tensor(2.0)}
    alive = weakref.WeakSet()

    def read(tensor, _region):
        assert not alive
        alive.add((copy := tensor.clone()).untyped_storage())
        return copy

    with Path("ours.pt").open("wb") as file:
        lazy = {name: LazyTensor(one.to("meta"), functools.partial(read, one)) for name, one in tensors.items()}
        write_pt(file, lazy, dtype)
    for mmap in (False, True):
        loaded = torch.load("ours.pt", weights_only=True, mmap=mmap)
        torch.testing.assert_close(loaded, {name: one.to(dtype) for name, one in tensors.items()}, atol=0, rtol=0)
        assert list(loaded) == list(tensors)
        assert all(one.data_ptr() % 64 == 0 for one in loaded.values())
    assert zipfile.ZipFile("ours.pt").testzip() is None


def export_in_small_files(args, full_rank):
    """Returns the files that this rank wrote, and the error that it ended with."""
    written, write = set(), SafetensorsFile.write

    def watched(file, tensors):
        if os.environ["RANK"] == full_rank:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written.add(file.path.name)
        write(file, tensors)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export_files, "MAX_FILE_PARAMETERS", 10_000)
        patch.setattr(SafetensorsFile, "write", watched)
        try:
            train_as_rank(args)
        except LaunchError as error:
            return written, error.message
    return written, None


@pytest.mark.slow
@on_ranks
def test_ranks_share_the_files_and_a_failure_of_one_is_everyones():
    args = entry_args(model={"num_layers": 4}, n_gpus=2, train_iters=1)
    assert all("disk is full" in error for _, error in call_on_ranks(2, export_in_small_files, args, "1"))
    assert [path.name for path in paths().checkpoints.iterdir()] == ["1"]
    (first, _), (second, _) = call_on_ranks(2, export_in_small_files, args, None)
    assert (len(first), len(second), first & second) == (3, 2, set())
    mark = ExportMark.read(paths().final / "fmlaunch.json")
    assert mark.weight_files.keys() == first | second
    assert not checksum_damage(paths().final, mark.files)
    assert_same_tensors(paths().final, export())
