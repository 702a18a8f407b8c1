import itertools
import random
from collections import Counter

import numpy as np
import pytest

from launcher.data.sampling.mixture import IGNORED
from tests.support.data import documents, one_epoch, prepared, random_text
from tests.support.files import sentences, write, write_lines

LENGTHS = {
    "plain, long tail": (0, lambda dice: 1 + int(dice.lognormvariate(5, 1.3))),
    "plain, all 0.6 of a row": (0, lambda dice: 307),
    "examples, exponential": (5, lambda dice: min(500, 1 + int(dice.expovariate(1 / 115)))),
    "examples, narrow": (5, lambda dice: dice.randint(104, 135)),
    "examples, two sizes": (5, lambda dice: dice.randint(*dice.choice([(20, 50)] * 4 + [(300, 450)]))),
}


@pytest.mark.parametrize("kind", LENGTHS)
def test_rows_are_97_percent_real_tokens_and_hold_every_target_once(kind, monkeypatch):
    monkeypatch.setattr("launcher.data.sampling.packing.SMALLEST_BUCKET", 1)
    dice, (prompt, length) = random.Random(1), LENGTHS[kind]
    records = [{"input": random_text(dice, prompt), "output": random_text(dice, length(dice))} for _ in range(4000)]
    rows = one_epoch(prepared(write_lines("a.jsonl", records), max_length=512).train)
    assert max(rows.row_lengths) <= 512
    assert np.mean(rows.row_lengths) >= 0.97 * 512
    answers = Counter(byte + 3 for record in records for byte in record["output"].encode()) + Counter({2: 4000})
    assert Counter(rows.targets[rows.targets != IGNORED].tolist()) == answers
    assert rows.positions.tolist() == [at for length in rows.document_lengths for at in range(length)]
    if prompt:
        assert len(rows.document_lengths) == 4000


def test_the_pieces_of_a_long_record_and_copies_of_a_short_one_are_scattered():
    pieces = documents(write("a.txt", "".join(f"{n:04}" * 4 for n in range(100))), max_length=16)
    numbers = [int(piece.partition("[")[2][:4]) for piece in pieces if "</s>" not in piece]
    assert abs(np.corrcoef(numbers, range(len(numbers)))[0, 1]) < 0.3
    copies = documents(write("b.txt", "\n".join(sentences(100) * 3)))
    assert sum(a == b for a, b in itertools.pairwise(copies)) < 10
