"""Token files, written here by each format's published layout and read back against the list that was written."""

import itertools
import os
import random
import struct
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from launcher.config.job import JobPaths, TrainJob
from launcher.data.cache.blocks import CacheError
from launcher.data.config import DataConfig
from launcher.data.mistakes import likely_mistakes
from launcher.data.prepare import prepare_data
from launcher.errors import InputError
from tests.support.data import BYTES, NO_TARGET, one_epoch
from tests.support.files import sentences, write
from tests.support.training import as_args, evaluations, losses, small_flags, train, trainer

BOS, EOS = 1, 2
LENGTH = 16
MEGATRON_TYPES = {"uint8": 1, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def opened(data, vocabulary=259, **settings):
    job = TrainJob.from_values({"data": str(data), "max_length": LENGTH, **settings}, JobPaths(cache_dir="cache"))
    return prepare_data(DataConfig.of(job, vocabulary), BYTES)


def ids_in(mixture):
    """In the order of the files, from the rows' inputs and their last target."""
    rows = mixture.sources[0]
    pieces = [piece & 0x7FFFFFFF for row in range(rows.rows) for piece in rows.read(row)]
    return [*(id for piece in pieces for id in piece[:-1].tolist()), int(pieces[-1][-1])]


def pairs_trained(mixture):
    """Each target with all of the context that it sees."""
    batch = one_epoch(mixture)
    inputs, targets, positions = batch.inputs.tolist(), batch.targets.tolist(), batch.positions.tolist()
    return [
        (tuple(inputs[at - position : at + 1]), target)
        for at, (position, target) in enumerate(zip(positions, targets, strict=True))
        if target != NO_TARGET
    ]


def write_index(path, lengths, bounds, dtype, offsets=None):
    if offsets is None:
        offsets = [0, *itertools.accumulate(length * np.dtype(dtype).itemsize for length in lengths)][:-1]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_TYPES[dtype], len(lengths), len(bounds))
    arrays = np.array(lengths, "<i4"), np.array(offsets, "<i8"), np.array(bounds, "<i8")
    write(path, header + b"".join(array.tobytes() for array in arrays))


def write_megatron(prefix, documents, dtype="uint16"):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    write(f"{prefix}.bin", np.array([id for sequence in sequences for id in sequence], dtype).tobytes())
    write_index(f"{prefix}.idx", list(map(len, sequences)), [0, *itertools.accumulate(map(len, documents))], dtype)
    return f"{prefix}.bin"


def write_llmc(path, ids, wide=False):
    header = np.zeros(256, "<i4")
    header[:3] = (20240801, 7, len(ids)) if wide else (20240520, 1, len(ids))
    return write(path, header.tobytes() + np.array(ids, "<u4" if wide else "<u2").tobytes())


def write_npy(path, ids, dtype):
    np.save(path, np.array(ids, dtype))
    return path


def write_plain(path, ids, dtype="<u2"):
    return write(path, np.array(ids, dtype).tobytes())


def some_ids(count, highest=258, seed=0):
    dice = random.Random(seed)
    edges = [id for id in (32767, 32768, 65535, 65536, highest) if id <= highest]
    return [*edges, *(dice.randint(3, min(highest, dice.choice([200, highest]))) for _ in range(count - len(edges)))]


WRITERS = {
    "nanoGPT": (65535, lambda ids: write_plain("train.bin", ids), {}),
    "uint32": (99999, lambda ids: write_plain("train.bin", ids, "<u4"), {"token_dtype": "uint32"}),
    "OLMo": (99999, lambda ids: write_plain("part-0.npy", ids, "<u4"), {"token_dtype": "uint32"}),
    "datatrove": (65535, lambda ids: write_plain("000.ds", ids), {"token_dtype": "uint16"}),
    "llm.c": (65535, lambda ids: write_llmc("a.bin", ids), {}),
    "llm.c wide": (99999, lambda ids: write_llmc("a.bin", ids, wide=True), {}),
    "Megatron": (65535, lambda ids: write_megatron("a", [[ids[:9]], [ids[9:]]]), {}),
    "Megatron prefix": (99999, lambda ids: write_megatron("set/a", [[ids]], "int32").removesuffix(".bin"), {}),
    "Megatron index": (99999, lambda ids: write_megatron("a", [[ids]], "int64").replace(".bin", ".idx"), {}),
    "Megatron folder": (258, lambda ids: os.path.dirname(write_megatron("set/a", [[ids]])), {}),
    "Megatron glob": (258, lambda ids: write_megatron("set/a", [[ids]]).replace("a.bin", "*"), {}),
    "npy": (99999, lambda ids: write_npy("a.npy", ids, "<i8"), {}),
    "npy, big-endian": (65535, lambda ids: write_npy("a.npy", ids, ">u2"), {}),
    "npy of rows": (99999, lambda ids: write_npy("a.npy", np.reshape(ids, (-1, 10)), "<i4"), {}),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_the_ids_are_read_as_they_were_written_and_nothing_is_copied(kind):
    highest, writer, settings = WRITERS[kind]
    ids = some_ids(1000, highest)
    mixture = opened(writer(ids), highest + 1, **settings).train
    assert ids_in(mixture) == ids
    assert mixture.sources[0].tokens == len(one_epoch(mixture).inputs) == 999
    assert not os.path.exists("cache")


@pytest.mark.parametrize("seed", range(8))
def test_no_token_of_a_megatron_document_sees_another_and_each_is_a_target_once(seed):
    dice, fresh = random.Random(seed), itertools.count(3)
    documents = [
        [[next(fresh) for _ in range(dice.choice([0, 1, 5, LENGTH, 40]))] for _ in range(dice.randint(0, 3))]
        for _ in range(30)
    ]
    owner = {id: number for number, document in enumerate(documents) for sequence in document for id in sequence}
    trained = pairs_trained(opened(write_megatron("a", documents), 60000).train)
    assert sorted(target for _, target in trained) == [id for id in owner if owner.get(id - 1) == owner[id]]
    assert all(owner[context[0]] == owner[target] and context[-1] == target - 1 for context, target in trained)


@pytest.mark.parametrize(("before", "after"), [([], [EOS]), ([EOS], []), ([BOS], []), ([BOS], [EOS])])
def test_a_stream_is_cut_at_the_marks_between_its_documents(before, after):
    dice = random.Random(0)
    ids = [id for letter in range(3, 60) for id in (*before, *[letter] * dice.randint(1, 30), *after)]
    trained = pairs_trained(opened(write_plain("a.bin", ids)).train)
    assert Counter(target for _, target in trained) == Counter(ids[1:])
    assert all(len({*context, target} - {BOS, EOS}) <= 1 for context, target in trained)
    assert max(len(context) for context, _ in trained) == LENGTH
    assert set(one_epoch(opened("a.bin", packing=False).train).document_lengths[:-1]) <= {
        LENGTH,
        (len(ids) - 1) % LENGTH,
    }


def test_a_folder_has_splits_and_a_share_is_held_out_from_the_end():
    shards = [some_ids(100, seed=seed) for seed in range(3)]
    for name, ids in zip(("val_000000", "train_000001", "train_000002"), shards, strict=True):
        write_llmc(f"fineweb/fineweb_{name}.bin", ids)
    write("fineweb/meta.pkl", b"\x80\x04")
    data = opened("fineweb")
    assert (ids_in(data.train), ids_in(data.evaluation)) == (shards[1][:-1] + shards[2], shards[0])

    ids = some_ids(10 * LENGTH + 1)
    data = opened(write_plain("a.bin", ids), eval_share=0.2)
    assert (ids_in(data.train), ids_in(data.evaluation)) == (ids[: 8 * LENGTH + 1], ids[8 * LENGTH :])


def test_text_stays_text_whatever_lies_beside_it_or_it_is_called():
    write("set/input.txt", "Some words.")
    write_plain("set/train.bin", some_ids(100))
    data = opened("set")
    assert (data.train.sources[0].tokens, "to train on token files, name them" in data.notes[0]) == (12, True)
    assert opened(write("words.bin", "Some words.")).train.sources[0].tokens == 12
    with pytest.raises(InputError, match="both token files and records"):
        opened("set/*.[bt]??")
    assert "token_dtype has no effect" in opened("set", token_dtype="uint32").notes[-1]


def cut(path, count):
    os.truncate(path, os.path.getsize(path) - count)
    return path


def with_overflown_offsets():
    write_megatron("a", [[some_ids(50)], [some_ids(50)]])
    write_index("a.idx", [50, 50], [0, 1, 2], "uint16", offsets=[0, 100 - 2**32])
    return "a.bin"


REFUSED = {
    "has the id 259 as its token 70": lambda: write_plain("a.bin", [*some_ids(70), 259]),
    "has the id -100 as its token 70": lambda: write_npy("a.npy", [*some_ids(70), -100], "<i8"),
    "no whole number of uint16": lambda: cut(write_plain("a.bin", some_ids(99)), 1),
    "--token_dtype uint32": lambda: write_plain("a.bin", some_ids(100), "<u4"),
    "--token_dtype int64": lambda: write_plain("a.bin", some_ids(100), "<i8"),
    "its header says 100 ids, which take 1,224": lambda: cut(write_llmc("a.bin", some_ids(100)), 2),
    "has 200 bytes, but its header": lambda: cut(write_llmc("a.bin", some_ids(100)), 1024),
    "its header says 100 ids, which take 528": lambda: cut(write_npy("a.npy", some_ids(100), "<i4"), 40),
    "a.npy has a damaged header": lambda: cut(write_npy("a.npy", some_ids(100), "<i4"), 500),
    "a.bin has 198 bytes, but a.idx lists 200": lambda: cut(write_megatron("a", [[some_ids(100)]]), 2),
    "a.idx has 54 bytes": lambda: (write_megatron("a", [[some_ids(100)]]), cut("a.idx", 8))[0],
    "offset of sequence 1 is not the sum": with_overflown_offsets,
    "a.idx is not an index of Megatron's": lambda: (write_plain("a.bin", some_ids(9)), write("a.idx", "TNTIDX"))[0],
    "a.bin is not there": lambda: (os.remove(write_megatron("a", [[some_ids(9)]])), "a.idx")[1],
    "as in uint32": lambda: cut(write_plain("a.bin", some_ids(100), "<u4"), 2),
    "b.bin has no .idx": lambda: (write_megatron("s/a", [[some_ids(9)]]), write_plain("s/b.bin", some_ids(9)), "s")[2],
    "named like a mask": lambda: (write_plain("s/0.npy", some_ids(99)), write_plain("s/0_mask.npy", [1] * 99), "s")[2],
    "multiple-choice": lambda: write("a.bin", struct.pack("<256i", 20240522, 1, *[0] * 254)),
    "float32 of shape": lambda: write_npy("a.npy", some_ids(100), "<f4"),
    "no tokens to train on": lambda: write_llmc("a.bin", []),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_that_would_be_misread_is_refused(message):
    with pytest.raises(InputError, match=message):
        opened(REFUSED[message]())


def test_a_large_vocabulary_needs_the_width_named_and_another_tokenizers_ids_are_warned_of():
    write_plain("a.bin", some_ids(100, 50256))
    with pytest.raises(InputError, match="does not say how wide"):
        opened("a.bin", 128256)
    (warning,) = likely_mistakes(opened("a.bin", 128256, token_dtype="uint16"))
    assert "another tokenizer made them" in warning


def test_a_bad_id_that_the_sample_missed_is_never_trained_on():
    ids = np.full(2**22, 7)
    ids[10_000] = 300
    rows = opened(write_plain("a.bin", ids)).train.sources[0]
    with pytest.raises(CacheError, match="id 300 as its token 10,000") as raised:
        rows.read(10_000 // LENGTH)
    assert not raised.value.retryable
    os.truncate("a.bin", 100)
    with pytest.raises(CacheError, match=r"a\.bin has become shorter"):
        rows.read(99)


def test_a_document_beyond_4_gib_is_found():
    ids = some_ids(LENGTH + 1)
    with open("a.bin", "wb") as file:
        file.seek(3 * 2**31)
        file.write(np.array(ids, "<u2").tobytes())
    write_index("a.idx", [2**30] * 3 + [5, LENGTH - 4], range(6), "uint16")
    first, second = opened("a.bin").train.sources[0].read(3 * 2**30 // LENGTH)
    assert (first[:-1].tolist(), second[1:].tolist()) == (ids[:5], ids[6:])


def test_a_terabyte_is_opened_and_read_with_the_work_and_memory_of_a_small_file():
    script = """
import resource, sys, psutil
from tests.data.test_token_files import opened
before = psutil.Process().io_counters().read_chars
mixture = opened(sys.argv[1], max_length=4096).train
mixture.batch(mixture.sources[0].rows // 2, 500)
print(psutil.Process().io_counters().read_chars - before, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    figures = []
    for size in (2**24, 2**40):
        os.truncate(write_plain("a.bin", some_ids(1000)), size)
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        figures.append(np.array(subprocess.check_output([sys.executable, "-c", script, "a.bin"], env=env).split(), int))
    assert figures[1] == pytest.approx(figures[0], rel=0.05)


def test_tokens_mix_with_text_resume_exactly_and_are_refused_once_they_change(fm):
    text = [id for sentence in sentences(200) for id in (BOS, *(3 + byte for byte in sentence.encode()), EOS)]
    write_plain("set/train.bin", text)
    write_plain("set/val.bin", text[:500])
    write("notes.txt", "\n".join(sentences(50, 1)))
    flags = {"data": "set,notes.txt", "lr_scheduler": "constant"}
    train(train_iters=3, **flags)
    assert train(**flags) == train("unbroken", **flags)
    assert losses()[-1] < losses()[0] - 1
    assert evaluations()[6] == evaluations("unbroken")[6]

    dropped = trainer(**flags | {"data": "notes.txt"}).dataloader.mixture
    assert dropped.batch(0, 24).inputs.tolist() == trainer(**flags).dataloader.mixture.batch(0, 24).inputs.tolist()
    write_plain("set/train.bin", text[::-1])
    with pytest.raises(InputError, match="set has other content"):
        trainer(**flags)


def test_a_cut_off_file_is_refused_before_the_job_is_queued(fm, queue):
    outcome = fm(*queue, *as_args(small_flags(data=cut(write_llmc("a.bin", some_ids(100)), 2))))
    assert (outcome.status, "its header says" in outcome.err, os.path.exists("submitted")) == (2, True, False)
