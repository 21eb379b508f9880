"""Class labels, and which sample each belongs to."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from edge8.calibration.data.matching import LABEL_NAMES
from edge8.calibration.data.samples import Samples
from edge8.calibration.data.sheets import AMBIGUOUS, NUMBER_LIKE, Row, Sheet, open_sheet
from edge8.calibration.data.stored import open_arrays
from edge8.exporters.boundary import Array
from edge8.exporters.errors import Edge8Error

LABEL_HEADINGS = (*LABEL_NAMES, "class_id", "category")
FILE_HEADINGS = ("file", "filename", "file_name", "path", "image", "image_id", "name", "id")
WANTED = "Give each sample's class number, counted from 0 as the model's outputs are."


def as_classes(labels: Array) -> Array | None:
    """Class numbers from whole numbers, a column of them, or one-hot rows; otherwise None."""
    if labels.dtype.kind not in "fiub" or not labels.size:
        return None
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    numbers = labels.astype(np.float64)
    valid = (
        labels.ndim == 1
        and ((numbers >= 0) & (numbers < 2**31) & (numbers.round() == numbers)).all()
    )
    return numbers.astype(np.int64) if valid else None


def read_labels(labels: Any, samples: Samples, named: bool) -> Array:
    """One class for each sample. `named` says that the samples' names are those of files."""
    if isinstance(labels, str | os.PathLike):
        path = Path(labels)
        if not path.is_file():
            raise Edge8Error(f"the labels file {path} does not exist. Check the path.")
        if path.suffix.lower() not in (".npy", ".npz"):
            try:
                return _from_sheet(open_sheet(path), samples, named)
            except Edge8Error as fault:
                raise Edge8Error(f"{path}: {fault}") from fault
        arrays = list(open_arrays(path).values())
        labels, where = arrays[0].part(0, 0) if len(arrays) == 1 else None, str(path)
    else:
        labels, where = labels.cpu() if hasattr(labels, "cpu") else labels, "the labels"
    try:
        if (classes := as_classes(np.asarray(labels))) is None:
            raise Edge8Error(f"it is not one array of class numbers. {WANTED}")
        return in_order(classes, samples, named)
    except Edge8Error as fault:
        raise Edge8Error(f"{where}: {fault}") from fault


def _from_sheet(sheet: Sheet, samples: Samples, named: bool) -> Array:
    rows = list(sheet.rows())
    label, file = sheet.column(LABEL_HEADINGS), sheet.column(FILE_HEADINGS)
    columns = range(len(sheet.columns))
    numeric = [c for c in columns if NUMBER_LIKE.fullmatch(rows[0].cells[c]) and c != file]
    if label is None and len(numeric) != 1 and len(columns) > 1:
        raise Edge8Error(
            "it does not show which column holds the class numbers. Head the columns file,label."
        )
    label = (*numeric, 0)[0] if label is None else label
    classes = np.array([_class_number(row, label) for row in rows], np.int64)
    others = [column for column in columns if column != label]
    if not named or not others:
        return in_order(classes, samples, named)
    if file is None and len(others) > 1:
        raise Edge8Error("it does not show which column names the files. Head that column file.")
    names = [row.cells[others[0] if file is None else file] for row in rows]
    return by_name(names, classes, samples)


def _class_number(row: Row, column: int) -> int:
    cell = row.cells[column]
    # 3.0 is how a column of floats is saved, but 3.000 could be thousands.
    plain = re.fullmatch(r"\+?\d+([.,]\d*)?(e\+?\d+)?", cell, re.I) and not AMBIGUOUS.fullmatch(
        cell
    )
    number = float(cell.replace(",", ".")) if plain else -1.0
    if not (0 <= number < 2**31 and number.is_integer()):
        raise Edge8Error(f"line {row.line}: {cell!r} is not a class number. {WANTED}")
    return int(number)


def in_order(classes: Array, samples: Samples, named: bool) -> Array:
    if len(classes) != len(samples):
        raise Edge8Error(
            f"there are {len(classes)} labels for {len(samples)} samples. Give one for each."
        )
    if named:
        keys = [re.sub(r"\d+", lambda n: n[0].zfill(20), name.casefold()) for name in samples.names]
        if (paths := [key.split("/") for key in keys]) != sorted(paths):
            raise Edge8Error(
                "labels without file names go by order, but these files sort differently by "
                "number or letter case than by character (img10, img2). Give file,label rows."
            )
    return classes


def by_name(names: Sequence[str], classes: Array, samples: Samples) -> Array:
    """A row names a file by any tail of its path, or by a longer path; the suffix is optional."""
    whole, ends = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    for name, number in zip(names, classes.tolist(), strict=True):
        own = tails(name)
        for tail in own[:1]:
            whole[tail].add(number)
        for tail in own[1:]:
            ends[tail].add(number)
    result, claimed = [], dict[str, str]()
    for name in samples.names:
        own = tails(name)
        bare = [tail.rpartition(".")[0] for tail in own]
        keys = [(whole, own[0]), (ends, own[0]), *((whole, key) for key in own[1:] + bare)]
        table, key = next(((t, k) for t, k in keys if k in t), (whole, None))
        if key is None:
            raise Edge8Error(f"it has no label for {name}. Add a row, or remove that sample.")
        if len(table[key]) > 1:
            raise Edge8Error(f"it gives {name} several labels. Keep one row for it.")
        if claimed.setdefault(key, name) != name:
            raise Edge8Error(f"its row {key} fits both {claimed[key]} and {name}. Give full paths.")
        result.append(min(table[key]))
    return np.array(result, np.int64)


def tails(name: str) -> list[str]:
    """a/b/c, b/c and c, in a form that is the same on every system."""
    parts = PurePosixPath(unicodedata.normalize("NFKC", name.replace("\\", "/")).casefold()).parts
    return ["/".join(parts[start:]) for start in range(len(parts))]
