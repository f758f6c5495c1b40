"""Parse tables of cells under a header: CSV, TSV and worksheets.

The training data readers and the streaming reader of `predict` both use this module, so they accept
and reject the same files with the same messages.
"""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Literal, NamedTuple

from explora.core.errors import InputError, mark_private
from explora.core.example import normalize_text

MAX_HEADER_SEARCH_ROWS = 20
DELIMITER_SAMPLE_CHARACTERS = 100_000
DELIMITERS = ",;\t|"
_NO_HEADER_HINT = "for a table without a header, set data.header to false (init --no-header)"

NumberedRow = tuple[int, list[str]]
"""The 1-based number of the row's first line, and its cells."""


class CsvDialect(NamedTuple):
    """The delimiter and the `csv` quoting mode of a delimited text file."""

    delimiter: str
    quoting: Literal[0, 3]


@dataclass(frozen=True)
class TableHeader:
    """The header row of a table, which validates data rows and converts them to records."""

    file_name: str
    row_number: int
    """0 if the header is generated."""
    cells: list[str]

    @cached_property
    def column_names(self) -> list[str]:
        """The stripped cells, without trailing empty ones. An unnamed inner column is `""`."""
        names = [cell.strip() for cell in self.cells]
        while not names[-1]:
            names.pop()
        return names

    def is_body_row(self, row_number: int, cells: list[str]) -> bool:
        """Return whether the row is neither a title nor a repetition of the header.

        Concatenated files repeat their header.
        """
        return row_number > self.row_number and cells != self.cells

    def check_field_count(self, row_number: int, cells: Sequence[str]) -> None:
        """Raise `InputError` if `cells` lacks a field, or has a value after the last named column.

        In delimited text, such a value indicates an unquoted delimiter.
        """
        column_count = len(self.column_names)
        if len(cells) == column_count:
            return
        if len(cells) < column_count or not is_blank_row(cells[column_count:]):
            raise InputError(
                f"{self.file_name}, row {row_number}: {len(cells)} fields, but the header names "
                f"{column_count}; a field that contains the delimiter needs quotes"
            )

    def build_record(self, cells: Sequence[str], keep_unnamed: bool = False) -> dict[str, str]:
        """Map the column names to `cells`. With `keep_unnamed`, an unnamed column has key `""`."""
        record = dict(zip(self.column_names, cells, strict=False))
        if "" in record and not keep_unnamed:
            del record[""]
        return record


def detect_csv_dialect(
    read_lines: Callable[[], Iterator[str]], expected_columns: Sequence[str]
) -> CsvDialect:
    """Detect the delimiter from the first lines, and the quoting mode from all lines.

    Every call of `read_lines` must start at the first line, without a byte order mark.
    """
    csv.field_size_limit(2**31 - 1)  # `MAX_ROW_CHARACTERS` applies later, with a clearer message
    sample = io.StringIO()
    for line in read_lines():
        sample.write(line[: DELIMITER_SAMPLE_CHARACTERS - sample.tell()])
        if sample.tell() >= DELIMITER_SAMPLE_CHARACTERS:
            break

    def score_delimiter(delimiter: str) -> tuple[bool, int, int]:
        reader = csv.reader(iterate_lines(sample.getvalue()), delimiter=delimiter)
        rows = list(islice(reader, MAX_HEADER_SEARCH_ROWS))
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        modal_width, row_count = widths.most_common(1)[0] if widths else (0, 0)
        has_header = any(has_expected_columns(cells, expected_columns) for cells in rows)
        return has_header, row_count, modal_width

    delimiter = max(DELIMITERS, key=score_delimiter)
    is_unquoted = delimiter == "\t" and _is_unquoted_tsv(read_lines)
    return CsvDialect(delimiter, csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL)


def parse_csv_rows(
    file_name: str, lines: Iterable[str], dialect: CsvDialect
) -> Iterator[NumberedRow]:
    """Yield every row of `lines` without reading ahead. Raise `InputError` for invalid quoting."""
    reader = csv.reader(lines, delimiter=dialect.delimiter, quoting=dialect.quoting, strict=True)
    row_number = 1
    try:
        for cells in reader:
            yield row_number, cells
            row_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file_name}, row {row_number}: a quote is misplaced ({error})") from None


def split_header(
    file_name: str,
    rows: Iterable[NumberedRow],
    expected_columns: Sequence[str],
    has_header: bool = True,
) -> tuple[TableHeader, Iterator[NumberedRow]] | None:
    """Return the header and the non-blank body rows, or None if all `rows` are blank.

    Without `has_header`, the columns are named `column_1`, `column_2`, and so on. Raise
    `InputError` if two columns have the same normalized name.
    """
    non_blank_rows = (row for row in rows if not is_blank_row(row[1]))
    first_rows = list(islice(non_blank_rows, MAX_HEADER_SEARCH_ROWS))
    if not first_rows:
        return None
    if has_header:
        header = TableHeader(file_name, *_find_header_row(first_rows, expected_columns))
    else:
        width = Counter(len(cells) for _, cells in first_rows).most_common(1)[0][0]
        header = TableHeader(file_name, 0, [f"column_{index + 1}" for index in range(width)])
    name_counts = Counter(normalize_text(name) for name in header.column_names if name)
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise InputError(
            f"{file_name}, row {header.row_number}: two columns are named "
            f"{mark_private(repr(duplicates[0]))}; {_NO_HEADER_HINT}"
        )
    return header, (row for row in chain(first_rows, non_blank_rows) if header.is_body_row(*row))


def has_expected_columns(cells: Sequence[str], expected_columns: Sequence[str]) -> bool:
    """Return whether `expected_columns` is non-empty and all are in `cells`, after normalizing."""
    expected_names = set(map(normalize_text, expected_columns))
    return bool(expected_names) and expected_names <= set(map(normalize_text, cells))


def is_blank_row(cells: Sequence[str]) -> bool:
    """Return whether every cell is empty or whitespace."""
    return not "".join(cells).strip()


def iterate_lines(text: str) -> Iterator[str]:
    """Iterate over the lines of `text` with universal newlines."""
    # `io.StringIO` would use four bytes per character.
    return io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")


def _is_unquoted_tsv(read_lines: Callable[[], Iterator[str]]) -> bool:
    """Detect TSV in which every line is one row and quotes are literal, as many programs write."""
    delimiter_counts = Counter(line.count("\t") for line in filter(str.strip, read_lines()))
    if len(delimiter_counts) > 1:
        return False
    reader = csv.reader(filter(str.strip, read_lines()), delimiter="\t", strict=True)
    try:
        return sum(1 for _ in reader) < delimiter_counts.total()
    except csv.Error:
        return True


def _find_header_row(rows: Sequence[NumberedRow], expected_columns: Sequence[str]) -> NumberedRow:
    """Return the first row with the expected columns, or else the first that is not a title.

    A title has fewer non-empty cells than a header, which may leave an index column unnamed.
    """
    value_counts = sorted(sum(map(bool, cells)) for _, cells in rows)
    median_value_count = value_counts[len(rows) // 2]

    def score_row(row: NumberedRow) -> tuple[bool, bool]:
        _, cells = row
        is_match = has_expected_columns(cells, expected_columns)
        min_value_count = 1 if is_match and len(cells) > 1 else 2
        return is_match, sum(map(bool, cells)) >= max(median_value_count - 1, min_value_count)

    return max(rows, key=score_row)
