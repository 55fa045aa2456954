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

_LABEL_HEADERS = ("label", "labels", "class", "target")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)", re.I | re.A)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_SNIFFED_LINES = 200

Row = tuple[int, list[str]]  # a line number and its cells


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        start = file.read(4)
        file.seek(0)
        wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Only headers and labels can hold other than ASCII, so no 8-bit encoding needs a guess.
        encoding, errors = ("utf-16", "replace") if wide else ("utf-8-sig", "backslashreplace")
        for line in io.TextIOWrapper(file, encoding, errors):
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
                yield reader.line_num, cells
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}, is not CSV: {error}.") from None


def _numbers_in(cells: list[str]) -> int:
    return sum(_NUMBER.fullmatch(cell) is not None for cell in cells)


def _delimiter(path: Path) -> str:
    """The one under which the most rows are numbers. A comma wins unless another also splits."""

    def score(delimiter: str) -> float:
        rows = [cells for _, cells in _rows(path, delimiter, _SNIFFED_LINES) if len(cells) > 1]
        return sum(_numbers_in(cells) / len(cells) >= 0.5 for cells in rows)

    return max(";\t|, ", key=score)


def _names_labels(cells: list[str]) -> bool:
    return any(cell.lower() in _LABEL_HEADERS for cell in cells)


def _split_header(rows: Iterator[Row], path: Path) -> tuple[list[str], Iterator[Row]]:
    """Finds the header among the rows before the data."""
    start = list(itertools.islice(rows, _SNIFFED_LINES))
    width = max((len(cells) for _, cells in start if _numbers_in(cells)), default=0)
    if not width:
        raise DataError(f"{path} has no rows of numbers. Give one sample a row.")
    header: list[str] = []
    for index, (_, cells) in enumerate(start):
        numbers = _numbers_in(cells)
        named = [cell for cell in cells if cell and cell.lower() not in _LABEL_HEADERS]
        counts_columns = len(named) > 2 and named == [str(i) for i in range(len(named))]
        # pandas numbers its columns. That is data only if the rows below are whole numbers too.
        below = [cell for _, later in start[index + 1 :] for cell in later[: len(named)]]
        is_numbering = counts_columns and (
            len(named) < len(cells) or any(re.search(r"\d[.,]\d", cell) for cell in below)
        )
        is_title = len(cells) < width and not _NUMBER.fullmatch(cells[0])
        if numbers and not is_title and not (is_numbering and not header):
            return header, itertools.chain(start[index:], rows)
        # A row of units, say, does not replace the header that names the labels.
        if _names_labels(cells) or (len(cells) == width and not _names_labels(header)):
            header = cells
    raise DataError(f"{path} has no rows of numbers. Give one sample a row.")


class _Numbers:
    """Parses cells, and makes sure that commas and points mean one thing in the whole file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._marks: dict[str, str] = {}
        self._comma_is_decimal = False

    def parse(self, cell: str, line: int) -> float:
        if not _NUMBER.fullmatch(cell):
            what = f"{cell!r} is not a number" if cell else "a cell is empty"
            raise DataError(
                f"{self._path}, line {line}: {what}. Give plain numbers in every column, and "
                "head a column of classes 'label'."
            )
        for mark in ",.":
            if mark in cell and mark not in self._marks:
                self._marks[mark] = f"{cell!r} (line {line})"
        if "," in cell and not self._comma_is_decimal:
            self._comma_is_decimal = not _MAYBE_THOUSANDS.fullmatch(cell)
        return float(cell.replace(",", "."))

    def check(self) -> None:
        if len(self._marks) == 2 or ("," in self._marks and not self._comma_is_decimal):
            raise DataError(
                f"{self._path} has {' and '.join(self._marks.values())}, so a mark may separate "
                "thousands. Save it with decimal points and no thousands separators."
            )


def open_table(path: Path, notify: Notify) -> tuple[StoredArray, Array | None]:
    """The samples, which go to a temporary file, and the labels if a column holds them."""
    header, rows = _split_header(_rows(path, _delimiter(path)), path)
    names = [name.lower() for name in header]
    label_column = next((names.index(name) for name in _LABEL_HEADERS if name in names), None)
    skipped = {label_column, 0} if names[:1] in ([""], ["unnamed: 0"]) else {label_column}
    spool = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the result.
    numbers, labels, count, width = _Numbers(path), [], 0, len(header)

    def read(start: int, length: int) -> Array:
        spool.seek(start * 8)
        return np.frombuffer(spool.read(length * 8), np.float64)

    weakref.finalize(read, spool.close)
    for line, cells in rows:
        if cells == header:
            continue
        width = width or len(cells)
        if len(cells) != width:
            raise DataError(
                f"{path}, line {line}, has {len(cells)} cells where the rows above have {width}. "
                "Fill or remove that row."
            )
        values = [numbers.parse(cell, line) for at, cell in enumerate(cells) if at not in skipped]
        spool.write(np.array(values, np.float64).tobytes())
        count += 1
        if label_column is not None:
            labels.append(cells[label_column])
    numbers.check()
    shape = (count, width - len(skipped - {None}))
    table = StoredArray(str(path), shape, np.dtype(np.float64), read, flat=True)
    return table, _label_indices(labels, path, notify) if labels else None


def _label_indices(labels: list[str], path: Path, notify: Notify) -> Array:
    if _numbers_in(labels) == len(labels):
        return np.array([float(label.replace(",", ".")) for label in labels])
    classes, indices = np.unique(labels, return_inverse=True)
    notify(f"The labels in {path} were numbered in alphabetical order: {', '.join(classes[:10])}.")
    return indices
