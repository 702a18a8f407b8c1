"""CSV as spreadsheets save it: any usual delimiter, blank rows, a title above the header."""

import csv
import itertools
from collections.abc import Iterator

from launcher.config.dataset import DataSource
from launcher.data.sources.examples import column_key, content_columns
from launcher.data.sources.parts import MAX_RECORD_CHARS, Broken, Item, Part, locate, numbered_lines, too_large
from launcher.errors import InputError

DELIMITERS = ",\t;|"
HEADER_WITHIN = 30


def read_table(part: Part, source: DataSource) -> Iterator[Item]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = (line for _, line in numbered_lines(part))
    latest = [""]

    def noted(line: str) -> str:
        latest[0] = line
        return line

    top = list(itertools.islice(lines, HEADER_WITHIN))
    if not any(map(str.strip, top)):
        return
    at, delimiter = _find_header(top, source)
    padded = f"{delimiter} " in top[at]
    reader = csv.reader(
        map(noted, itertools.chain(top[at:], lines)), delimiter=delimiter, strict=True, skipinitialspace=padded
    )
    header, wanted = _cells(top[at], delimiter), content_columns(source)
    if repeated := [name for name in header if column_key(name) in wanted and header.count(name) > 1]:
        raise InputError(f"{locate(part, at + 1)}: two columns are named {repeated[0]!r}.", "Rename one.")
    while True:
        line = at + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(part, line) from None
            if (swallowed := at + reader.line_num - line) > 0:
                hint = "Close the quote. It cannot be skipped, since the records in those lines would go with it."
                raise InputError(f"{locate(part, line)}: a quote runs on for {swallowed} more lines.", hint) from None
            if delimiter == "\t" and len(plain := latest[0].removesuffix("\n").split("\t")) == len(header):
                yield line, dict(zip(header, plain, strict=True))  # Many programs write TSV with no quoting at all.
            else:
                yield line, Broken(f"not CSV ({error})")
            continue
        if cells is None:
            return
        if not "".join(cells).strip(" \t\x1a") or [cell.strip() for cell in cells] == header:
            continue  # An empty row, or the header: it is repeated where files were joined.
        if any(cells[len(header) :]) or any(header[len(cells) :]):
            yield (
                line,
                Broken(f"{len(cells)} cells under {len(header)} columns; quote text that holds {delimiter!r}"),
            )
        else:
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _find_header(lines: list[str], source: DataSource) -> tuple[int, str]:
    """The first line that names most of the columns in use; failing that, the first of the widest."""
    wanted = content_columns(source)

    def merit(choice: tuple[int, str]) -> tuple[int, int]:
        cells = _cells(lines[choice[0]][:10_000], choice[1])
        known = len(wanted & set(map(column_key, cells)))
        looks_like_names = all(len(cell) < 64 for cell in cells) and choice[0] < 5
        return known, min(2, sum(map(bool, cells))) if known or looks_like_names else 0

    return max(itertools.product(range(len(lines)), DELIMITERS), key=merit)
