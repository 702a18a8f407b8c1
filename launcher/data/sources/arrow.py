"""Parquet and Arrow files. pyarrow is slow to import, so only a function that meets such a file does."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO, TYPE_CHECKING

from launcher.config.dataset import DataSource
from launcher.data.sources.columns import without_nulls
from launcher.data.sources.compression import open_seekable
from launcher.data.sources.parts import PARTS_PER_FILE, FilePart
from launcher.data.sources.records import NumberedRecord
from launcher.errors import InputError, first_line

if TYPE_CHECKING:
    import pyarrow

PARQUET_SIGNATURE = b"PAR1\x15"
ARROW_FILE_SIGNATURE = b"ARROW1"
BATCH_RECORDS = 256


def split_parquet(whole: FilePart, source: DataSource) -> list[FilePart]:
    """Parts of whole row groups. A compressed file stays one, since each part would unpack all of it."""
    import pyarrow.parquet

    with _open(whole) as file:
        groups = pyarrow.parquet.ParquetFile(file).num_row_groups
    groups_per_part = max(1, groups if whole.compression else groups // PARTS_PER_FILE)
    parts = []
    for start in range(0, groups, groups_per_part):
        end = min(groups, start + groups_per_part)
        parts.append(replace(whole, start=start, end=end, size=whole.size * (end - start) // groups))
    return parts


def read_parquet(part: FilePart, source: DataSource) -> Iterator[NumberedRecord]:
    """The records of the part's row groups, numbered from the start of the file."""
    import pyarrow.parquet

    with _open(part) as file:
        table = pyarrow.parquet.ParquetFile(file)
        before = sum(table.metadata.row_group(group).num_rows for group in range(part.start))
        batches = table.iter_batches(BATCH_RECORDS, row_groups=range(part.start, part.end), use_threads=False)
        yield from enumerate(_records(batches, source), before + 1)


def read_arrow(part: FilePart, source: DataSource) -> Iterator[NumberedRecord]:
    """Both of Arrow's forms: the file, and the stream that the `datasets` library saves."""
    import pyarrow

    with _open(part) as file:
        is_stream = file.read(len(ARROW_FILE_SIGNATURE)) != ARROW_FILE_SIGNATURE
        file.seek(0)
        if is_stream:
            batches = pyarrow.ipc.open_stream(file)
        else:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from enumerate(_records(batches, source), 1)


def _records(batches: "Iterable[pyarrow.RecordBatch]", source: DataSource) -> Iterator[object]:
    for batch in batches:
        # A column of objects gives each the keys of all others. A transform may count on that.
        nested = [] if source.options.transforms else [one.name for one in batch.schema if "struct<" in str(one.type)]
        # A batch may hold the whole file, which would take many times its size as Python objects.
        for start in range(0, batch.num_rows, BATCH_RECORDS):
            for record in batch.slice(start, BATCH_RECORDS).to_pylist():
                yield record | {name: without_nulls(record[name]) for name in nested} if nested else record


@contextlib.contextmanager
def _open(part: FilePart) -> Iterator[IO[bytes]]:
    import pyarrow

    with open_seekable(part.path, part.compression) as file:
        try:
            yield file
        except pyarrow.ArrowException as error:
            raise InputError(f"Cannot read {part.path}: {first_line(error)}", "Is it damaged, or cut short?") from None
