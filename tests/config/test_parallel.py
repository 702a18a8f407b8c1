import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.config.parallel import ParallelDims, StoredBatch, batch_layout
from launcher.config.training import BatchSettings, ParallelSettings
from launcher.errors import InputError

sizes = st.integers(1, 4)


@given(replicas=sizes, shards=sizes, cp=sizes, tp=sizes)
def test_each_rank_has_its_place_in_the_mesh(replicas, shards, cp, tp):
    dims = ParallelDims.of(ParallelSettings(replicas=replicas, cp_size=cp, tp_size=tp), replicas * shards * cp * tp)
    assert list(dims.mesh_shape.values()) == [replicas, shards * cp, tp]
    # A device mesh numbers its ranks with the last dimension running fastest.
    places = itertools.product(*map(range, (replicas, shards, cp, tp)))
    for rank, (replica, shard, cp_rank, tp_rank) in enumerate(places):
        assert (dims.dp_rank(rank), dims.cp_rank(rank), dims.tp_rank(rank)) == (
            replica * shards + shard,
            cp_rank,
            tp_rank,
        )
        assert (dims.copy_index(rank, replicas), dims.copy_index(rank, replicas * tp)) == (
            replica,
            replica * tp + tp_rank,
        )


@pytest.mark.parametrize(
    ("settings", "words", "sizes"),
    [
        ({"tp_size": 4}, "the 6 processes", "1, 2, 3, 6"),
        ({"tp_size": 2, "replicas": 2}, "the 3 groups of tp_size 2", "1, 3"),
        ({"tp_size": 3, "cp_size": 3}, "the 2 groups of tp_size 3", "1, 2"),
        ({"replicas": 2, "ep_size": 2}, "the 3 processes of a replica", "1, 3"),
    ],
)
def test_ranks_that_cannot_be_divided_are_refused_with_the_sizes_that_can(settings, words, sizes):
    with pytest.raises(InputError, match=words) as refused:
        ParallelDims.of(ParallelSettings(**settings), 6)
    assert f": {sizes}." in refused.value.hint


@pytest.mark.parametrize(
    ("ranks", "settings", "shards"),
    [
        (256, {}, 256),
        (8192, {}, 256),
        (264, {}, 88),
        (2048, {"tp_size": 8}, 256),
        (1024, {"ep_size": 512}, 1024),
        (257, {}, 257),
    ],
)
def test_auto_shards_over_whole_nodes_and_256_ranks_at_most(ranks, settings, shards):
    assert ParallelDims.of(ParallelSettings(replicas="auto", **settings), ranks).dp_shard == shards


@given(batch_size=sizes, grad_accum=sizes, before=sizes, after=sizes)
def test_a_resume_keeps_its_global_batch_or_refuses(batch_size, grad_accum, before, after):
    rows = batch_size * grad_accum * before
    arguments = (
        BatchSettings(batch_size=batch_size, grad_accum=grad_accum),
        ParallelDims(dp_shard=after),
        StoredBatch(batch_size, grad_accum, rows),
    )
    if rows % after:
        with pytest.raises(InputError, match="cannot be split"):
            batch_layout(*arguments)
    else:
        layout = batch_layout(*arguments)
        assert (layout.global_batch_size, layout.batch_size <= batch_size) == (rows, True)
