import json

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from launcher.errors import LaunchError
from launcher.pretrain.checkpoint import shard_files, shard_reader
from launcher.pretrain.checkpoint.load import lazy_weights
from launcher.pretrain.checkpoint.shard_index import ShardIndex, boxes_by_key, rank_boxes
from launcher.runs.checkpoints import SHARD_INDEX_NAME, find_checkpoint, read_checkpoint
from tests.pretrain.model.comparison import tensors_in
from tests.pretrain.ranks import on_ranks, train_as_rank, train_on_ranks
from tests.support.files import FIXTURES
from tests.support.training import paths, train

FLAGS = {"global_batch_size": 8, "batch_size": 4, "save_iters": 3}


@pytest.mark.slow
@on_ranks
def test_torchs_own_tools_open_it_and_no_number_is_stored_twice():
    train_on_ranks(4, "run", **FLAGS, tp_size=2, replicas=2)
    folder = find_checkpoint(paths().checkpoints).path
    dcp_to_torch_save(folder, "whole.pt")
    weights = {key[7:]: one for key, one in torch.load("whole.pt").items() if key.startswith("weight.")}
    torch.testing.assert_close(weights, tensors_in(paths().final), atol=0, rtol=0)
    index = ShardIndex(folder / SHARD_INDEX_NAME)
    boxes = dict(
        index.boxes_within({key: tuple(slice(0, size) for size in one.shape) for key, one in index.tensors.items()})
    )
    assert {len(one) for key, one in boxes.items() if "norm" in key} == {1}
    assert {int(rank) for one in boxes.values() for rank in one[:, 0]} == {0, 1, 2, 3}


def train_as_one_of_many(args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_files, "MOST_RANKS_FOR_TORCH_METADATA", 1)
        train_as_rank(args)


@pytest.mark.slow
@on_ranks
def test_what_many_ranks_saved_is_resumed_by_its_index_alone(monkeypatch):
    monkeypatch.setenv("TORCH_GLOO_LAZY_INIT", "1")
    unbroken = train_on_ranks(4, "run", worker=train_as_one_of_many, **FLAGS, tp_size=2)
    assert not (paths().checkpoints / "3/.metadata").exists()
    monkeypatch.setattr(shard_reader, "BOXES_AT_ONCE", 10)
    assert train("one", **FLAGS, resume=paths().checkpoints / "3") == pytest.approx(unbroken[3:], abs=1e-4)


def test_a_save_that_lacks_a_shard_fails():
    tensors = {"w": torch.empty(4, 3)}
    halves = [
        rank_boxes(tensors, {"w": (rank, 0, 99, (slice(2 * rank, 2 * rank + 2), slice(0, 3)))}) for rank in (0, 1)
    ]
    assert boxes_by_key(tensors, halves)["w"].tolist() == [[0, 0, 99, 0, 0, 2, 3], [1, 0, 99, 2, 0, 2, 3]]
    with pytest.raises(LaunchError, match="6 of the 12 numbers of w"):
        boxes_by_key(tensors, [halves[0], np.zeros_like(halves[1])])


def test_version_3_is_read():
    """Two ranks saved it, as if they were many. Its weight is the numbers from 0 to 11."""
    checkpoint = read_checkpoint(FIXTURES / "format-3/checkpoint")
    assert (json.loads((checkpoint.path / "checkpoint.json").read_text())["format"], checkpoint.damage()) == (3, None)
    weight = lazy_weights(checkpoint)["w"]
    assert weight.read().tolist() == torch.arange(12.0).view(4, 3).tolist()
    assert weight.read_part((slice(1, 3), slice(2, 3))).tolist() == [[5], [8]]
