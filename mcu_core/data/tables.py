"""CSV tables as spreadsheets and scripts write them: one sample a row, and optionally a label."""

import codecs
import csv
import io
import itertools
import re
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError
from mcu_core.data.arrays import StoredArray
from mcu_core.data.fitting import Notify
from mcu_core.data.headers import NUMBER, Row, find_header, label_column, numbers_in
from mcu_core.data.labels import number_labels

_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")
_HUNDREDS = re.compile(r"[+-]?[1-9]\d\d")
_SUMMARIES = ("total", "totals", "sum", "average", "mean")
_SNIFFED_LINES = 200


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        start = file.read(4)
        file.seek(0)
        wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Only headers and labels can hold other than ASCII, so no 8-bit encoding needs a guess.
        encoding, errors = ("utf-16", "replace") if wide else ("utf-8-sig", "backslashreplace")
        with io.TextIOWrapper(file, encoding, errors) as lines:
            for line in lines:
                yield line.replace("\u2212", "-").replace("\x1a", "")


def _rows(path: Path, delimiter: str, limit: int | None = None) -> Iterator[Row]:
    lines: Iterator[str] = itertools.islice(_lines(path), limit)
    if delimiter == " ":
        lines = (" ".join(line.split()) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _without_comment_mark(reader.line_num, cells, delimiter)
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}, is not CSV: {error}.") from None


def _without_comment_mark(line: int, cells: list[str], delimiter: str) -> Row:
    """Other cells may start with a '#' too: a spreadsheet's #N/A, or the name of a class."""
    if cells[0] == "#":  # before a space, or else heading a column of row numbers
        return Row(line, cells[1:] if delimiter == " " else ["", *cells[1:]], is_comment=True)
    is_marked = cells[0].startswith("# ") or (cells[0].startswith("#") and not numbers_in(cells))
    return Row(line, [cells[0].lstrip("# "), *cells[1:]], True) if is_marked else Row(line, cells)


def _delimiter(path: Path) -> str:
    """The one under which the most rows are numbers. A comma wins unless another also splits."""

    def score(delimiter: str) -> float:
        start = _rows(path, delimiter, _SNIFFED_LINES)
        rows = [row.cells for row in start if len(row.cells) > 1 and not row.is_comment]
        return sum(numbers_in(cells) / len(cells) >= 0.5 for cells in rows)

    return max(";\t|, ", key=score)


class _Numbers:
    """Parses cells, and makes sure that commas and points mean one thing in the whole file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._marks: dict[str, str] = {}
        self._is_decimal = False  # whether some mark cannot be one between thousands
        self._marked_columns: set[int] = set()
        self._columns_of_hundreds: set[int] = set()

    def parse(self, cell: str, line: int, column: int) -> float:
        if not NUMBER.fullmatch(cell):
            what = f"{cell!r} is not a number" if cell else "a cell is empty"
            raise DataError(
                f"{self._path}, line {line}: {what}. Give plain numbers in every column, and "
                "head a column of classes 'label'."
            )
        for mark in ",.":
            if mark in cell and mark not in self._marks:
                self._marks[mark] = f"{cell!r} (line {line})"
        if not self._is_decimal and ("," in cell or "." in cell):
            self._is_decimal = not _MAYBE_THOUSANDS.fullmatch(cell)
            self._marked_columns.add(column)
        elif not self._is_decimal and _HUNDREDS.fullmatch(cell):
            self._columns_of_hundreds.add(column)
        return float(cell.replace(",", "."))

    def check(self) -> None:
        # A point is in doubt only in a column such as 850, 1.173.
        in_doubt = "," in self._marks or self._marked_columns & self._columns_of_hundreds
        if len(self._marks) == 2 or (in_doubt and not self._is_decimal):
            raise DataError(
                f"{self._path} has {' and '.join(self._marks.values())}, so a mark may separate "
                "thousands. Save it with decimal points and no thousands separators."
            )


def open_table(path: Path, notify: Notify) -> tuple[StoredArray, Array | None, tuple[str, ...]]:
    """The samples, which go to a temporary file, and any labels with the names of their classes."""
    rows = _rows(path, _delimiter(path))
    start = list(itertools.islice(rows, _SNIFFED_LINES))
    header, first_sample = find_header(start, path, notify)
    labelled = label_column(header)
    has_index = bool(header) and header[0].lower() in ("", "unnamed: 0")
    skipped = {labelled, 0} if has_index else {labelled}
    spool = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the result.
    numbers, labels, count, width = _Numbers(path), [], 0, len(header)

    def read(start: int, length: int) -> Array:
        spool.seek(start * 8)
        return np.frombuffer(spool.read(length * 8), np.float64)

    weakref.finalize(read, spool.close)
    for line, cells, is_comment in itertools.chain(start[first_sample:], rows):
        if is_comment or (cells == header and (len(header) > 2 or not numbers_in(header))):
            continue
        width = width or len(cells)
        if len(cells) != width:
            raise DataError(
                f"{path}, line {line}, has {len(cells)} cells where the rows above have {width}. "
                "Fill or remove that row."
            )
        values = [
            numbers.parse(cell, line, at) for at, cell in enumerate(cells) if at not in skipped
        ]
        spool.write(np.array(values, np.float64).tobytes())
        count += 1
        if labelled is not None:
            if not cells[labelled]:
                raise DataError(f"{path}, line {line}, has no label. Fill or remove that row.")
            labels.append(cells[labelled])
    numbers.check()
    if labels and labels[-1].lower() in _SUMMARIES and labels.count(labels[-1]) == 1:
        raise DataError(
            f"The last row of {path} is labelled {labels[-1]!r}, and so seems to be no sample. "
            "Remove it, or if it is one, move it up."
        )
    shape = (count, width - len(skipped - {None}))
    table = StoredArray(str(path), shape, np.dtype(np.float64), read, flat=True)
    if numbers_in(labels) < len(labels):
        return table, *number_labels(labels, str(path), notify)
    return table, np.array([float(x.replace(",", ".")) for x in labels]) if labels else None, ()
