import itertools
import random
import string
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.data.sampling.mixture import IGNORED
from launcher.data.sampling.shuffle import permute
from tests.support.data import documents, one_epoch, prepared, summary
from tests.support.files import sentences, write, write_lines

LETTERS = string.ascii_lowercase


def random_text(dice, length):
    return "".join(dice.choices(LETTERS, k=length))


@pytest.mark.parametrize(
    ("prompt", "answer", "rule", "expected"),
    [
        ("QR", "abc", "segment", ["<s>QR[abc</s>]"]),
        ("QR", LETTERS[:13], "drop", ["<s>QR[abcdefghijklm</s>]"]),
        ("QR", LETTERS[:20], "segment", ["<s>QR[abcdefghijklmn]"]),
        ("", LETTERS[:25], "segment", ["<s>[abcdefghijklmnop]", "p[qrstuvwxy</s>]"]),
        ("", LETTERS[:16], "segment", ["<s>[abcdefghijklmnop]", "p[</s>]"]),
        ("", LETTERS[:25], "head", ["<s>[abcdefghijklmnop]"]),
        ("", LETTERS[:25], "drop", []),
        ("Q" * 14, "abc", "segment", []),
    ],
)
def test_cutting_to_16_positions(prompt, answer, rule, expected):
    entries = [
        {
            "path": str(write_lines("a.jsonl", [{"input": prompt, "output": answer}, {"output": "z"}])),
            "oversize_rule": rule,
        }
    ]
    assert sorted(documents(entries=entries, max_length=16, packing=False)) == sorted([*expected, "<s>[z</s>]"])
    assert sum(summary(entries=entries, max_length=16)["notes"].values()) == (len(prompt + answer) > 15)


def test_do_compact_keeps_both_ends_of_a_prompt_and_all_of_the_answer():
    prompt, answer = random_text(random.Random(0), 200), "A" * 74
    entries = [{"path": str(write_lines("a.jsonl", [{"input": prompt, "output": answer}])), "do_compact": True}]
    # q = 256 - 1 - 74 = 181, so 90 tokens from each end, of which BOS is one.
    assert documents(entries=entries) == [f"<s>{prompt[:89]}{prompt[-90:]}[{answer}</s>]"]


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


def test_the_pieces_of_a_long_record_and_copies_of_a_short_one_are_scattered():
    pieces = documents(write("a.txt", "".join(f"{n:04}" * 4 for n in range(100))), max_length=16)
    numbers = [int(piece.partition("[")[2][:4]) for piece in pieces if "</s>" not in piece]
    assert abs(np.corrcoef(numbers, range(len(numbers)))[0, 1]) < 0.3
    copies = documents(write("b.txt", "\n".join(sentences(100) * 3)))
    assert sum(a == b for a, b in itertools.pairwise(copies)) < 10


@given(st.integers(1, 300), st.integers(0, 2**64 - 1))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(index, size, key) for index in range(size)) == list(range(size))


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


def test_prepare_reports_on_each_source(fm):
    write_lines("a.jsonl", [{"input": "q", "output": "a"}, {"output": ""}, {"input": "r", "output": "b" * 99}, 5])
    flags = ["prepare", "--config=tiny", "--data=a.jsonl", "--max_length=16", "--max_bad_records=1", "--packing=0"]
    report = fm(*flags, "--train_iters=1", "--json").json
    assert {key: report["sources"][0][key] for key in ("records", "tokens", "share", "epochs", "broken", "notes")} == {
        "records": 2,
        "tokens": 19,
        "share": 1,
        "epochs": 8,
        "broken": 1,
        "notes": {"cut to one row": 1, "dropped: no text to learn": 1},
    }
    shown = fm(*flags).out
    assert "a.jsonl:4: 5 is not an object" in shown
    assert "<s>q⟦a</s>⟧" in shown or "<s>r⟦bbb" in shown


def test_the_rate_follows_the_targets_of_the_real_rows(fm):
    write_lines("a.jsonl", [{"input": f"{n:09}", "output": "a" * 19} for n in range(60)])
    flags = [
        "lr",
        "--json",
        "--data=a.jsonl",
        "--tokenizer_path=bytes",
        "--max_length=100",
        "--batch_size=5",
        "--n_gpus=8",
    ]
    advice = fm(*flags, "--nnodes=2").json
    # Three examples of 29 positions fit a row, each with 20 targets.
    assert (advice["valid_ratio"], advice["tokens_per_update"]) == (0.6, 8000)
    assert advice["lr"] == pytest.approx(3e-4 * (4800 / 4e6) ** 0.5)
    mistral = fm(*flags, "--nnodes=2", "--model_config", write("m.json", {"model_type": "mistral"})).json
    assert mistral["lr"] == fm(*flags, "--nnodes=2", "--mistral_or_gemma").json["lr"] == pytest.approx(advice["lr"] / 6)
    assert fm(*flags, "--nnodes=2", "--base_lr=1.5e-4").json["lr"] == pytest.approx(advice["lr"] / 2)
    assert "muP" in fm(*flags, "--config=2.4b").err
    assert "rule of thumb" in fm("lr", *flags[2:]).out
