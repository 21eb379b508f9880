"""Delimited text as spreadsheets and people save it."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge8.calibration.data.matching import LABEL_NAMES
from edge8.exporters.errors import Edge8Error

DELIMITERS = "\t;|, "
HEAD_LINES = 100
# A heading lies this many times its column's span away from it.
FAR = 3
TRUTH = {"true": 1.0, "false": 0.0}
NUMBER_LIKE = re.compile(r"(?i)[-+−]?[.,]?\d[\d.,'’\s]*(e[-+]?\d+)?|true|false")
MISSING = re.compile(r"(?i)nan|[-+]?inf(inity)?|n/a|null|#\S+[!?A]")
GROUPED = r"[-+]?[1-9]\d{0,2}(?:%s\d{3})+"
AMBIGUOUS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    """A table, less its title, its blank rows, and its blank columns."""

    path: Path
    delimiter: str
    header: list[str] | None
    columns: list[int]
    first_line: int

    def rows(self) -> Iterator[Row]:
        for line, cells in _rows(read_lines(self.path), self.delimiter):
            if line < self.first_line:
                continue
            kept = [cells[column] if column < len(cells) else "" for column in self.columns]
            if _filled(kept) < _filled(cells):
                raise Edge8Error(
                    f"line {line} has more cells than the table's {len(kept)} columns. Remove "
                    "them, or put quotes around a cell that holds the separator."
                )
            if kept != self.header:
                yield Row(line, kept)

    def column(self, names: Iterable[str]) -> int | None:
        """The first of these names that the header has, in any letter case."""
        header = [name.casefold() for name in self.header or ()]
        return next((header.index(n.casefold()) for n in names if n.casefold() in header), None)

    def decimal_mark(self, columns: Sequence[int], given: str | None) -> str:
        """The first number that can be read in one way only settles it for the whole table."""
        if given:
            return "," if given == "comma" else "."
        doubt = None
        for line, cells in self.rows():
            for cell in (cells[column] for column in columns):
                marks = re.findall("[.,]", cell) if NUMBER_LIKE.fullmatch(cell) else []
                if not marks:
                    continue
                if marks == ["."] and self.delimiter in ", ":
                    return "."
                if not AMBIGUOUS.fullmatch(cell):
                    repeated = marks.count(marks[-1]) > 1
                    return str(marks[-1]) if not repeated else ".,".replace(marks[-1], "")
                doubt = doubt or (line, cell)
        if doubt:
            raise Edge8Error(
                f"line {doubt[0]}: {doubt[1]} could be a fraction or thousands. Give --decimal "
                "point or --decimal comma."
            )
        return "."


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in file:
                if "\0" in line:
                    raise UnicodeError
                yield line
    except UnicodeError as fault:
        raise Edge8Error(
            'it is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from fault


def open_sheet(path: Path, decimal: str | None = None, headed: bool | None = None) -> Sheet:
    """`headed` says whether a first row of numbers is the header."""
    delimiter = _delimiter(path, decimal)
    head = list(itertools.islice(_rows(read_lines(path), delimiter), HEAD_LINES))
    if not head:
        raise Edge8Error("it is empty. Give a file with one sample a line.")
    counts = Counter(_filled(row.cells) for row in head if _has_value(row)) or Counter([1])
    width = max(counts, key=lambda count: (counts[count], count))
    full = (i for i, row in enumerate(head) if _has_value(row) and _filled(row.cells) >= width)
    start = next(full, 1)
    header = _header(head[:start], width)
    if headed is None:
        headed = _counts_columns(head[start:])
        if not (header or headed) and _stands_apart(head[start:]):
            raise Edge8Error(
                f"line {head[start].line} could be a sample, or headings that are numbers. Give "
                "--header or --no-header."
            )
    if headed and start < len(head) and (header is None or _counts_columns(head[start:])):
        header = head[start]
    if header:
        body = [row for row in head if row.line > header.line]
    else:  # a short row of nothing but numbers is a faulty sample, not a title
        body = [row for row in head[:start] if _is_numbers(row)] + head[start:]
    if not body:
        raise Edge8Error("it has a header and no rows. Give a file with one sample a line.")
    header = header and _aligned(header, body, width)
    shaping = [header] if header else []
    shaping += [row for row in body if _filled(row.cells) == width]
    columns = sorted({index for row in shaping for index, cell in enumerate(row.cells) if cell})
    names = [(*header.cells[c : c + 1], "")[0] for c in columns] if header else None
    return Sheet(path, delimiter, names, columns, body[0].line)


def _delimiter(path: Path, decimal: str | None) -> str:
    """The first that splits most lines, or the last line, under a title longer than the table."""
    head = itertools.islice(filter(None, map(str.strip, read_lines(path))), HEAD_LINES)
    lines = [line[:10_000] for line in head]

    def splits(delimiter: str) -> bool:
        split = [len(next(csv.reader([line], delimiter=delimiter))) > 1 for line in lines]
        return 2 * sum(split) > len(split) or (len(split) <= 4 and any(split[-1:]))

    bare_commas = decimal == "comma" and not any('"' in line for line in lines)
    return next(filter(splits, DELIMITERS.replace(",", "") if bare_commas else DELIMITERS), ";")


def _header(above: Sequence[Row], width: int) -> Row | None:
    """Among the rows above the first whole sample: titles, then the header, then faulty rows."""
    least = max(width - 1, min(width, 2))  # an index column has no heading
    rows = [row for row in above if not _has_value(row) and _filled(row.cells) >= least]
    labelled = [row for row in rows if {cell.lower() for cell in row.cells} & {*LABEL_NAMES}]
    # In a narrow table, a title may be as wide as the header.
    likeliest = labelled or (rows[::-1] if width <= 2 else rows)
    return max(likeliest, key=lambda row: min(width, _filled(row.cells)), default=None)


def to_number(cell: str, mark: str) -> float:
    """Raises ValueError for anything but one number.

    >>> to_number("1.234,5", ","), to_number("−1 234.5", ".")
    (1234.5, -1234.5)
    """
    if cell.lower() in TRUTH:
        return TRUTH[cell.lower()]
    whole, _, fraction = cell.replace("−", "-").partition(mark)
    if re.fullmatch(GROUPED % r"[.,'’\s]", whole):
        whole = re.sub(r"[.,'’\s]", "", whole)
    if "." in whole or "_" in cell:
        raise ValueError(cell)
    return float(f"{whole}.{fraction}" if mark in cell else whole)


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield Row(reader.line_num, cells)
    except csv.Error as fault:
        raise Edge8Error(f"line {reader.line_num}: {fault}. Check its quotes.") from fault


def _filled(cells: Sequence[str]) -> int:
    return len(cells) - cells.count("")


def _has_value(row: Row) -> bool:
    return any(NUMBER_LIKE.fullmatch(cell) or MISSING.fullmatch(cell) for cell in row.cells)


def _is_numbers(row: Row) -> bool:
    return all(map(NUMBER_LIKE.fullmatch, filter(None, row.cells)))


def _counts_columns(rows: Sequence[Row]) -> bool:
    """pandas heads nameless columns 0, 1, 2. Above fractions, that is no sample."""
    names = [cell for row in rows[:1] for cell in row.cells if cell]
    counted = len(names) > 1 and names == [str(index) for index in range(len(names))]
    return counted and any(re.search("[.,]", cell) for row in rows[1:] for cell in row.cells)


def _stands_apart(rows: Sequence[Row]) -> bool:
    """Wavelengths or years head a table in order, and far from the values under them."""
    try:
        first, *others = ([to_number(cell, ".") for cell in row.cells if cell] for row in rows)
        low, high = np.min(others, 0), np.max(others, 0)
        away = np.maximum(low - first, np.subtract(first, high)) > FAR * (high - low)
    except ValueError:
        return False
    ordered = (np.diff(first) > 0).all() or (np.diff(first) < 0).all()
    return bool(len(first) > 2 and len(others) > 3 and ordered and away.mean() > 0.5)


def _aligned(header: Row, body: Sequence[Row], width: int) -> Row:
    """NumPy writes a # before the headings, and R gives its column of row names none."""
    first, *rest = header.cells
    if first.startswith("#") and (name := first.lstrip("# ")):
        return Row(header.line, [name, *rest])
    if first == "#" and _filled(rest) == width:
        return Row(header.line, rest)
    names = [row.cells[0] for row in body]
    are_names = len({*names}) == len(names) and not any(re.search(r"\d[.,]\d", n) for n in names)
    short = first and len(header.cells) == width - 1 == len(body[0].cells) - 1
    return Row(header.line, ["", *header.cells]) if short and are_names else header
