"""A table of features, one sample a row."""

import array
import itertools
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge8.calibration.data.arrays import Specs, read_whole
from edge8.calibration.data.labels import as_classes
from edge8.calibration.data.matching import LABEL_NAMES
from edge8.calibration.data.options import DataOptions
from edge8.calibration.data.samples import Samples
from edge8.calibration.data.shapes import Expected
from edge8.calibration.data.sheets import HEAD_LINES, NUMBER_LIKE, Row, Sheet, open_sheet, to_number
from edge8.calibration.data.stored import Store, StoredArray
from edge8.exporters.errors import Edge8Error

log = logging.getLogger(__name__)

INDEX_NAMES = ("", "id", "index", "unnamed: 0")
SUMMARY = re.compile(r"(?i)(grand |sub)?(total|sum|mean|average)s?:?")
DOUBLE = np.dtype("float64")  # so that whole numbers stay exact
LARGEST = float(np.finfo(np.float32).max)


def read_table(path: Path, expected: Expected, options: DataOptions) -> tuple[Samples, Specs]:
    sheet = open_sheet(path, options.decimal, options.header)
    shape = _fixed_shape(expected, options)
    features, label = _choose_columns(sheet, options, math.prod(shape) if shape else None)
    mark = sheet.decimal_mark(features, options.decimal)
    store, lines, labels = Store(), array.array("q"), array.array("d")
    for row in sheet.rows():
        if SUMMARY.fullmatch(row.cells[0]):
            raise Edge8Error(f"line {row.line} ({row.cells[0]}) is not a sample. Remove it.")
        store.append(np.array(_numbers(sheet, row, features, mark), DOUBLE))
        lines.append(row.line)
        if label is not None:
            labels.append(_number_or_nan(row.cells[label], mark))
    stored = StoredArray(store, 0, (len(lines), *(shape or [len(features)])), DOUBLE)
    samples, specs = read_whole(stored, expected, options)
    classes = None if label is None else as_classes(np.array(labels))
    if label is not None and classes is None:
        log.warning("%s: %s is not all class numbers, so it is unused.", path, _name(sheet, label))
    record = {"columns": [sheet.header[column] for column in features]} if sheet.header else {}
    return replace(
        samples, name_of=lambda row: f"line {lines[row]}", labels=classes, preprocessing=record
    ), specs


def _fixed_shape(expected: Expected, options: DataOptions) -> tuple[int, ...] | None:
    """The shape of a row, if it is known and there is one obvious way to fold a row into it."""
    shapes = (
        [s.shape for s in expected] if isinstance(expected, Sequence) else options.shapes.values()
    )
    axes = next(iter(shapes), ())[1:]
    sizes = tuple(axis for axis in axes if isinstance(axis, int))
    return sizes if sizes and sizes == axes and sum(size > 1 for size in sizes) <= 2 else None


def _choose_columns(
    sheet: Sheet, options: DataOptions, width: int | None
) -> tuple[list[int], int | None]:
    def find(name: str) -> int:
        column = sheet.column([name])
        if column is None and name.isdecimal() and 1 <= int(name) <= len(sheet.columns):
            return int(name) - 1
        if column is None:
            raise Edge8Error(f"it has no column {name!r}. Give a heading, or a position from 1.")
        return column

    left = set(map(find, options.skip_columns))
    headings = enumerate(name.casefold() for name in sheet.header or ())
    left |= {column for column, name in headings if name in INDEX_NAMES and (name or not column)}
    # In a table, y may as well be a coordinate; it is the label only if it is one too many.
    one_spare = len(sheet.columns) - len(left) - 1 == width
    names = [name for name in LABEL_NAMES if name != "y" or one_spare]
    label = find(options.label_column) if options.label_column else sheet.column(names)
    features = [c for c in range(len(sheet.columns)) if c not in left and c != label]
    as_asked = list(options.columns) == [_name(sheet, column) for column in features]
    findable = sheet.header or all(map(str.isdecimal, options.columns))
    # Headings may repeat, so they are searched only if needed.
    if options.columns and findable and not as_asked:
        features = list(map(find, options.columns))
    elif width and len(features) > width:
        features = _without_remarks(sheet, features, width)
    if not features or (width and len(features) != width):
        listed = ", ".join(_name(sheet, column) for column in features[:12])
        raise Edge8Error(
            f"it has {len(features)} columns of features ({listed}), and the model takes "
            f"{width or 'at least one'}. Name any others with --label-column and "
            "--skip-column, or the features with --columns."
        )
    return features, label


def _without_remarks(sheet: Sheet, features: list[int], width: int) -> list[int]:
    """Columns without any number are left out if exactly the model's inputs remain."""
    rows = list(itertools.islice(sheet.rows(), HEAD_LINES))
    numeric = [c for c in features if any(NUMBER_LIKE.fullmatch(row.cells[c]) for row in rows)]
    if len(numeric) != width:
        return features
    text = ", ".join(_name(sheet, column) for column in features if column not in numeric)
    log.warning("%s: left out the text in %s.", sheet.path, text)
    return numeric


def _numbers(sheet: Sheet, row: Row, columns: Sequence[int], mark: str) -> list[float]:
    cells = [row.cells[column] for column in columns]
    text = "\n".join(cells)
    try:  # plain numbers, at the speed of `float`
        if "_" not in text and (mark == "." or "." not in text):
            numbers = list(map(float, text.replace(mark, ".").split("\n")))
            if len(numbers) == len(cells) and sum(map(abs, numbers)) <= LARGEST:
                return numbers
    except ValueError:
        pass
    numbers = [_number_or_nan(cell, mark) for cell in cells]
    for column, cell, number in zip(columns, cells, numbers, strict=True):
        if not abs(number) <= LARGEST:
            problem = f"{cell!r} is not a finite number with the decimal mark {mark!r}"
            raise Edge8Error(
                f"line {row.line}, {_name(sheet, column)}: {problem if cell else 'it is empty'}. "
                "Mend or remove the row, or leave the column out with --skip-column."
            )
    return numbers


def _number_or_nan(cell: str, mark: str) -> float:
    try:
        return to_number(cell, mark)
    except ValueError:
        return math.nan


def _name(sheet: Sheet, column: int) -> str:
    return (sheet.header and sheet.header[column]) or f"column {column + 1}"
