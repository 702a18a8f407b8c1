from launcher.config.job import JobPaths, TrainJob
from launcher.data.prepare import DataConfig, prepare_data
from launcher.data.report import marked_text
from launcher.data.tokenizers.base import ByteTokenizer
from tests.support.files import write

BYTES = ByteTokenizer()


def prepared(data="", tokenizer=BYTES, entries=None, cache="cache", **settings):
    if entries:
        settings["dataset_config"] = str(write("configs/mix.json", entries))
    job = TrainJob.from_values({"data": str(data), "max_length": 256} | settings, JobPaths(cache_dir=cache))
    return prepare_data(DataConfig.of(job), tokenizer)


def one_epoch(mixture):
    return mixture.batch(0, sum(stream.rows.rows for stream in mixture.streams))


def documents(data="", tokenizer=BYTES, **settings):
    """The documents of one epoch, as text with their targets in brackets, in the order of training."""
    return texts(prepared(data, tokenizer, **settings).train, tokenizer)


def texts(mixture, tokenizer=BYTES):
    return marked_text(one_epoch(mixture), tokenizer).replace("⟦", "[").replace("⟧", "]").split("\n")


def summary(data="", **settings):
    return prepared(data, **settings).train.streams[0].rows.summary
