import random
from collections import Counter

import numpy as np
import pytest

from launcher.data.sampling.mixture import Mixture
from launcher.data.sampling.phases import Position, lay_out
from tests.support.data import prepared
from tests.support.files import sentences, write


def test_each_epoch_has_every_row_once_in_a_new_order_and_batches_run_across_them():
    mixture = prepared(write("a.txt", "\n".join(sentences(400)))).train
    count = mixture.streams[0].rows.rows
    rows = [mixture.batch(row, 1).inputs.tobytes() for row in range(2 * count)]
    assert len(set(rows[:count])) == count
    assert sorted(rows[:count]) == sorted(rows[count:])
    assert rows[:count] != rows[count:]
    assert mixture.batch(count - 2, 5).inputs.tobytes() == b"".join(rows[count - 2 : count + 3])
    assert mixture.batch(10**12, 1).inputs.tobytes() in rows
    assert prepared("a.txt", seed=1).train.batch(0, 1).inputs.tobytes() != rows[0]


def three_sources(**last):
    weights = {"a": (0.1, 2), "b": (0.6, 12), "c": (1.3, 30)}
    entries = [
        {
            "task_name": name,
            "path": str(write(f"{name}.txt", "\n".join(sentences(60, 0, longest)))),
            "abs_weight": weight,
        }
        for name, (weight, longest) in weights.items()
    ]
    return [*entries[:2], entries[2] | last]


@pytest.mark.parametrize("packing", [True, False])
def test_token_shares_follow_abs_weight(packing):
    mixture = prepared(entries=three_sources(), packing=packing).train
    rows = mixture.batch(10**9, 4000)
    assert np.bincount(rows.row_tasks, rows.row_lengths) / len(rows.inputs) == pytest.approx(
        [0.05, 0.3, 0.65], rel=0.01
    )
    assert [mixture.batch(10**9 + row, 1).row_tasks[0] for row in range(50)] == rows.row_tasks[:50]


def test_a_source_that_may_not_repeat_drops_out_and_epochs_end_them_all():
    entries = three_sources(allow_repeat=False)
    endless = prepared(entries=entries).train
    sizes = [stream.rows.rows for stream in endless.streams]
    assert Counter(endless.batch(0, 500).row_tasks)[2] == endless.counts(10**9)[2] == sizes[2]
    finite = prepared(entries=entries, epochs=2).train
    assert np.bincount(finite.batch(0, 10**6).row_tasks).tolist() == [2 * sizes[0], 2 * sizes[1], sizes[2]]
    assert [len(finite.batch(finite.length + offset, 4).row_tasks) for offset in (-1, 0, 5)] == [1, 0, 0]


@pytest.mark.parametrize("seed", range(5))
def test_whenever_epochs_change_each_source_goes_on_from_where_it_is(seed):
    dice = random.Random(seed)
    entries = three_sources()
    mixture = prepared(entries=entries, epochs=1).train
    seen, position = [], 0
    for epochs in (2, 1.5, None, 40):
        count = dice.randint(0, mixture.length - position if mixture.length else 30)
        seen += [mixture.documents(row)[0].tobytes() for row in range(position, position + count)]
        position += count
        streams = prepared(entries=entries, epochs=epochs).train.streams
        mixture = Mixture(streams, mixture.seed, lay_out(streams, mixture.phases, Position(0, position, 1)))
    seen += [mixture.documents(row)[0].tobytes() for row in range(position, mixture.length)]

    unbroken = prepared(entries=entries, epochs=40).train
    assert sorted(seen) == sorted(unbroken.documents(row)[0].tobytes() for row in range(unbroken.length))
