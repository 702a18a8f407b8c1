"""Parquet and Arrow files."""

import contextlib
import gzip
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from launcher.data.sources.parts import Item, Part, reading
from launcher.errors import InputError, first_line

BATCH_ROWS = 256


@contextlib.contextmanager
def _open(part: Part) -> Iterator[IO[bytes] | gzip.GzipFile]:
    with reading(part.path), gzip.open(part.path) if part.gzipped else open(part.path, "rb") as file:
        try:
            yield file
        except pyarrow.ArrowException as error:
            raise InputError(f"Cannot read {part.path}: {first_line(error)}", "Is it damaged, or cut short?") from None


def split_columnar(whole: Part) -> list[Part]:
    if whole.format == "arrow":
        return [whole]
    with _open(whole) as file:
        groups = pyarrow.parquet.ParquetFile(file).num_row_groups
    step = max(1, groups if whole.gzipped else groups // 32)
    spans = [(start, min(groups, start + step)) for start in range(0, groups, step)]
    return [replace(whole, start=start, end=end, size=whole.size * (end - start) // groups) for start, end in spans]


def read_columnar(part: Part) -> Iterator[Item]:
    with _open(part) as file:
        row, batches = _parquet_batches(file, part) if part.format == "parquet" else (0, _arrow_batches(file))
        for batch in batches:
            for start in range(0, batch.num_rows, BATCH_ROWS):
                yield from enumerate(batch.slice(start, BATCH_ROWS).to_pylist(), row + start + 1)
            row += batch.num_rows


def _parquet_batches(file: Any, part: Part) -> tuple[int, Any]:
    table = pyarrow.parquet.ParquetFile(file)
    before = sum(table.metadata.row_group(group).num_rows for group in range(part.start))
    return before, table.iter_batches(BATCH_ROWS, row_groups=range(part.start, part.end), use_threads=False)


def _arrow_batches(file: Any) -> Any:
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    if not has_footer:
        return pyarrow.ipc.open_stream(file)
    reader = pyarrow.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))
