"""Preparing data in a test, and seeing its rows as text."""

import csv
import io
import json
import string
from pathlib import Path

import sentencepiece

from launcher.config.job import JobPaths, TrainJob
from launcher.data.config import DataConfig
from launcher.data.prepare import prepare_data
from launcher.data.tokenizers.base import ByteTokenizer
from tests.support.files import sentences, write

BYTES = ByteTokenizer()
# What each id of `bytes` stands for, as the manual gives it.
BYTE_PIECES = [b"<unk>", b"<s>", b"</s>", *(bytes([byte]) for byte in range(256))]
NO_TARGET = -100
RECORDS = [{"input": f"für {n}, à é;", "output": f'Größe "{n}"\n|\tand so on'} for n in range(40)]


def as_csv(records=RECORDS, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", **dialect)
    writer.writerow(records[0])
    writer.writerows(record.values() for record in records)
    return text.getvalue()


def as_json_lines(records=RECORDS):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def random_text(dice, length):
    return "".join(dice.choices(string.ascii_lowercase, k=length))


def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(300)),
        model_writer=model,
        vocab_size=310,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
        **options,
    )
    return write("tokenizer.model", model.getvalue())


def tokenizer_folder(template=None):
    """A Hugging Face folder with the ids of `bytes`."""
    Path("folder").mkdir()
    BYTES.save(Path("folder"))
    if template:
        write("folder/chat_template.jinja", template)
    return "folder"


def prepared(data="", tokenizer=BYTES, entries=None, cache="cache", **settings):
    if entries:
        settings["dataset_config"] = str(write("configs/mix.json", entries))
    job = TrainJob.from_values({"data": str(data), "max_length": 256, **settings}, JobPaths(cache_dir=cache))
    return prepare_data(DataConfig.of(job), tokenizer)


def summary(data="", **settings):
    return prepared(data, **settings).train.streams[0].rows.summary


def one_epoch(mixture):
    return mixture.batch(0, sum(stream.rows.rows for stream in mixture.streams))


def documents(data="", tokenizer=BYTES, **settings):
    return texts(prepared(data, tokenizer, **settings).train)


def texts(mixture):
    """The documents of one epoch, as text with their targets in brackets, in the order of training.

    None of the product's decoding is used, so the ids must be those of `bytes`.
    """
    batch = one_epoch(mixture)
    found = []
    start = 0
    for length in batch.document_lengths:
        end = start + length
        found.append(_bracketed(batch.inputs[start:end].tolist(), batch.targets[start:end].tolist()))
        start = end
    return found


def _bracketed(inputs, targets):
    text = BYTE_PIECES[inputs[0]]
    in_brackets = False
    for position, target in enumerate(targets):
        is_target = target != NO_TARGET
        if is_target != in_brackets:
            text += b"[" if is_target else b"]"
            in_brackets = is_target
        if position + 1 < len(inputs):
            assert target in (NO_TARGET, inputs[position + 1]), "a target is not the next input"
            text += BYTE_PIECES[inputs[position + 1]]
        elif is_target:
            text += BYTE_PIECES[target] + b"]"
    return text.decode(errors="replace").replace("\n", "\\n").replace("\t", "\\t")
