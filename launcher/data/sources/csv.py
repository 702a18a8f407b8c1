"""CSV as spreadsheets save it: any usual delimiter, blank rows, a title above the header."""

import csv
import itertools
from collections.abc import Iterable, Iterator

from launcher.config.dataset import DataSource
from launcher.data.sources.columns import column_key
from launcher.data.sources.examples import content_columns
from launcher.data.sources.parts import FilePart, locate, numbered_lines, too_large
from launcher.data.sources.records import MAX_RECORD_CHARS, BrokenRecord, NumberedRecord
from launcher.errors import InputError

DELIMITERS = ",\t;|"
HEADER_WITHIN_LINES = 30
# A header that names no known column has to look like one.
UNKNOWN_HEADER_WITHIN_LINES = 5
LONGEST_NAME = 63


def read_csv(part: FilePart, source: DataSource) -> Iterator[NumberedRecord]:
    """Each row under the header, by the header's names. Its number is that of the line on which it starts."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = (line for _, line in numbered_lines(part))
    top = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    if not any(line.strip() for line in top):
        return
    wanted = content_columns(source)
    title_lines, delimiter = _find_header(top, wanted)
    header = _header_cells(top[title_lines], delimiter)
    for name in header:
        if column_key(name) in wanted and header.count(name) > 1:
            raise InputError(f"{locate(part, title_lines + 1)}: two columns are named {name!r}.", "Rename one.")

    row_lines: list[str] = []
    reader = csv.reader(
        _copying(itertools.chain(top[title_lines:], lines), into=row_lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=f"{delimiter} " in top[title_lines],
    )
    while True:
        line = title_lines + reader.line_num + 1
        row_lines.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            _check_skippable(part, line, row_lines)
            yield line, _unquoted_row(row_lines[0], header, delimiter) or BrokenRecord(f"not CSV ({error})")
            continue
        if cells is None:
            return
        is_blank = not "".join(cells).strip(" \t\x1a")
        is_header = [cell.strip() for cell in cells] == header  # It is repeated where files were joined.
        if not is_blank and not is_header:
            yield line, _by_name(cells, header, delimiter)


def _copying(lines: Iterable[str], into: list[str]) -> Iterator[str]:
    """Python's reader does not say which lines it took for a row that it then refused, and limits only each cell."""
    chars = 0
    for line in lines:
        chars = len(line) + (chars if into else 0)
        into.append(line)
        if chars > MAX_RECORD_CHARS:
            raise csv.Error("too long a row")
        yield line


def _check_skippable(part: FilePart, line: int, row_lines: list[str]) -> None:
    if sum(map(len, row_lines)) > MAX_RECORD_CHARS:
        raise too_large(part, line) from None
    if len(row_lines) > 1:
        raise InputError(
            f"{locate(part, line)}: a quote runs on for {len(row_lines) - 1} more lines.",
            "Close the quote. It cannot be skipped, since the records in those lines would go with it.",
        ) from None


def _unquoted_row(line: str, header: list[str], delimiter: str) -> dict[str, str] | None:
    """Many programs write TSV with no quoting at all, so that a quote is only text."""
    cells = line.removesuffix("\n").split("\t")
    if delimiter == "\t" and len(cells) == len(header):
        return dict(zip(header, cells, strict=True))
    return None


def _by_name(cells: list[str], header: list[str], delimiter: str) -> dict[str, str] | BrokenRecord:
    if any(cells[len(header) :]) or any(header[len(cells) :]):
        return BrokenRecord(f"{len(cells)} cells under {len(header)} columns; quote text that holds {delimiter!r}")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _header_cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _find_header(lines: list[str], wanted: set[str]) -> tuple[int, str]:
    """The header's index and delimiter: the first line that names most of `wanted`, or else that has several cells."""

    def merit(choice: tuple[int, str]) -> tuple[int, int]:
        index, delimiter = choice
        cells = _header_cells(lines[index][:10_000], delimiter)
        known = len(wanted & {column_key(cell) for cell in cells})
        looks_like_names = index < UNKNOWN_HEADER_WITHIN_LINES and all(len(cell) <= LONGEST_NAME for cell in cells)
        if not known and not looks_like_names:
            return 0, 0
        # Two cells tell a header from a title. More would only favour a record that is full of commas.
        return known, min(2, sum(1 for cell in cells if cell))

    return max(itertools.product(range(len(lines)), DELIMITERS), key=merit)
