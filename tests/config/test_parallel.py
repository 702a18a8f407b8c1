import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.config.parallel import ParallelDims, StoredBatch, batch_layout
from launcher.config.training import BatchSettings, ParallelSettings
from launcher.errors import InputError

sizes = st.integers(1, 4)


@given(replicas=sizes, shards=sizes, tp=sizes)
def test_each_rank_has_its_place_in_the_mesh(replicas, shards, tp):
    dims = ParallelDims.of(ParallelSettings(replicas=replicas, tp_size=tp), replicas * shards * tp)
    assert list(dims.mesh_shape.values()) == [replicas, shards, tp]
    # A device mesh numbers its ranks with the last dimension running fastest.
    for rank, (replica, shard, tp_rank) in enumerate(itertools.product(range(replicas), range(shards), range(tp))):
        assert (dims.dp_rank(rank), dims.tp_rank(rank)) == (replica * shards + shard, tp_rank)


@pytest.mark.parametrize(
    ("settings", "words"), [({"tp_size": 4}, "6 processes"), ({"tp_size": 2, "replicas": 2}, "the 3")]
)
def test_ranks_that_cannot_be_divided_are_refused(settings, words):
    with pytest.raises(InputError, match=words):
        ParallelDims.of(ParallelSettings(**settings), 6)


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
