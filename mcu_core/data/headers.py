"""Tells a table's titles and header from its samples."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError
from mcu_core.data.fitting import Notify

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)", re.I | re.A)
_LABEL_HEADERS = ("label", "labels", "class", "target")
_HOW_TO_SETTLE = (
    "If it is a header, start that line with '# '. If it is a sample, put a line of column names "
    "above it."
)


class Row(NamedTuple):
    """`is_comment` is for a line that starts with '# ', as NumPy's headers do."""

    line: int
    cells: list[str]
    is_comment: bool = False


def numbers_in(cells: Sequence[str]) -> int:
    return sum(NUMBER.fullmatch(cell) is not None for cell in cells)


def label_column(header: Sequence[str]) -> int | None:
    names = [name.lower() for name in header]
    return next((names.index(name) for name in _LABEL_HEADERS if name in names), None)


def find_header(rows: Sequence[Row], path: Path, notify: Notify) -> tuple[list[str], int]:
    """The names of the columns, if any, and the index of the first sample among these rows."""
    numeric = [row for row in rows if numbers_in(row.cells) and not row.is_comment]
    width = max((len(row.cells) for row in numeric), default=0)
    samples = (i for i, row in enumerate(rows) if row in numeric and _is_sample(rows, i, width))
    start = next(samples, None)
    if start is None:
        raise DataError(f"{path} has no rows of numbers. Give one sample a row.")
    above = {index: _as_names(row, width) for index, row in enumerate(rows[:start])}
    # A row of units, say, does not replace the header that names the labels.
    labelled = [i for i, x in above.items() if label_column(x) is not None and len(x) >= width]
    headers = labelled or [index for index, names in above.items() if len(names) == width]
    if not headers:
        return (rows[start].cells, start + 1) if _heads(rows[start:], path, notify) else ([], start)
    header = above[headers[-1]]
    # Below the header, a row that lacks some of its cells is a faulty sample, and not a title.
    column = label_column(header)
    classes = {x for row in rows[start:] if column is not None for x in row.cells[column:][:1]}
    for index in range(headers[-1] + 1, start):
        if rows[index] in numeric or not classes.isdisjoint(rows[index].cells):
            return header, index
    return header, start


def _is_sample(rows: Sequence[Row], index: int, width: int) -> bool:
    """Whether a row that holds numbers is neither a title nor a header."""
    cells, below = rows[index].cells, [row.cells for row in rows[index + 1 :]]
    column = label_column(cells)
    if column is not None and below:
        # A class may be called "target" too: under a header, or in other rows as well.
        is_headed = any(label_column(row.cells) == column for row in rows[:index])
        return is_headed or [cells[column]] in (x[column:][:1] for x in below if x != cells)
    if not cells[0] and below and all(x[0].isdigit() for x in below):  # above pandas' index
        return False
    return len(cells) == width or NUMBER.fullmatch(cells[0]) is not None


def _as_names(row: Row, width: int) -> list[str]:
    """NumPy writes the header as it is given, which may be with other separators than the rows'."""
    if row.is_comment and len(row.cells) != width:
        return re.split(r"\s*[,;|\t]\s*|\s+", " ".join(row.cells))
    return row.cells


def _heads(rows: Sequence[Row], path: Path, notify: Notify) -> bool:
    """Whether a first row of plain numbers names the columns, as wavelengths do."""
    first, width = rows[0], len(rows[0].cells)
    below = [x.cells for x in rows[1:] if not x.is_comment and numbers_in(x.cells) == len(x.cells)]
    below = [cells for cells in below if len(cells) == width]
    if numbers_in(first.cells) < width or not below:
        return False
    shown = ", ".join(first.cells[:4]) + (", ..." if width > 4 else "")
    where = f"{path}, line {first.line} ({shown})"
    verdict = _judge(first.cells, below)
    if verdict == "header":
        notify(f"{where} was taken as a header. If it is a sample, put column names above it.")
    elif verdict == "unclear":
        raise DataError(f"{where} may be a header of numbers, or a sample. {_HOW_TO_SETTLE}")
    elif verdict == "odd sample":
        notify(f"{where} was taken as a sample, but may be a header. {_HOW_TO_SETTLE}")
    return verdict == "header"


def _values(rows: Sequence[Sequence[str]]) -> Array:
    values = np.array([[float(cell.replace(",", ".")) for cell in cells] for cells in rows])
    return np.asarray(np.nan_to_num(values).clip(-1e100, 1e100))


def _is_sorted(values: Array) -> Array:
    steps = np.diff(values)
    return np.asarray((steps > 0).all(-1) | (steps < 0).all(-1))


def _is_even(values: Array) -> Array:
    steps = np.diff(values)
    return np.asarray(np.isclose(steps, steps[..., :1], rtol=1e-3).all(-1))


def _judge(
    cells: list[str], below: list[list[str]]
) -> Literal["header", "unclear", "odd sample", "sample"]:
    """A header of numbers is in order, and differs from the samples in size or in spelling."""
    (first,), others, width = _values([cells]), _values(below), len(cells)
    low, high = min(others.min(), 0), max(others.max(), 0)
    far_cells = np.maximum(first - high, low - first) > 2 * (high - low)
    is_far = high > low and far_cells.mean() > 0.5
    is_whole = all(cell.isdigit() for cell in cells)
    decimals = np.mean([not cell.lstrip("+-").isdigit() for row in below for cell in row])
    stands_out = is_whole and decimals > 0.5
    counts = is_whole and first[0] in (0, 1) and (np.diff(first) == 1).all()
    is_pandas = counts and first[0] == 0

    if width < 3:  # Too few numbers to be in order by more than chance.
        if is_far or (stands_out and (is_pandas or (counts and width == 2))):
            return "header" if width == 2 and is_whole and (counts or stands_out) else "unclear"
        if is_pandas and width == 2 and others.max() > 9 and not _is_counting(others):
            return "unclear"
        return "odd sample" if is_pandas or (counts and width == 2) else "sample"
    if not _is_sorted(first):
        return "odd sample" if is_far else "sample"
    is_even = counts or (width > 3 and _is_even(first))
    if is_far or (is_even and stands_out) or (is_pandas and decimals > 0):
        return "header"
    if (is_even and _is_even(others).mean() < 0.5) or (width >= 8 and not _is_sorted(others).any()):
        return "unclear"
    is_odd = (counts and not _is_counting(others)) or (is_whole and decimals > 0.9)
    return "odd sample" if is_odd else "sample"


def _is_counting(rows: Array) -> bool:
    return bool((np.diff(rows) == 1).all())
