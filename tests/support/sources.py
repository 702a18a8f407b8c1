"""Seeing which files a source stands for, and which records they hold."""

from launcher.config.dataset import DataSource, SourceOptions
from launcher.data.sources.files import find_files, left_out_notes
from launcher.data.sources.readers import read_records, split_file


def source(path, **options):
    return DataSource("set", "--data", SourceOptions(path=str(path), **options))


def found(path):
    return find_files(source(path))


def notes(path):
    return "\n".join(left_out_notes("set", found(path)))


def texts_in(files, **options):
    """The `text` of every record, sorted."""
    named = source("", **options)
    parts = [part for file in files for part in split_file(str(file), named)]
    return sorted(record["text"] for part in parts for _, record in read_records(part, named))
