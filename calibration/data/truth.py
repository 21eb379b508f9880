"""Labels that are more than a class: boxes, masks, lines of text, numbers and images."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps

from edge8.calibration.data.folders import IMAGES, walk
from edge8.calibration.data.labels import FILE_HEADINGS, by_name, in_order, tails
from edge8.calibration.data.pixels import Frame
from edge8.calibration.data.samples import Samples
from edge8.calibration.data.sheets import open_sheet, read_lines, to_number
from edge8.calibration.data.stored import open_arrays
from edge8.exporters.boundary import Array
from edge8.exporters.errors import Edge8Error, blamed_on

# The tasks whose labels in a table or an array are not class numbers.
VALUED = ("text", "regression", "image", "multi-label", "segmentation")
Truth = Callable[[int], Any]


@dataclass(frozen=True)
class Boxes:
    """Corners are left, top, right and bottom, as shares of the model's input.

    `ids` are a model's anchors, or a truth's categories as its file numbers them.
    """

    corners: Array
    classes: Array
    scores: Array
    ids: Array

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.corners[rows], self.classes[rows], self.scores[rows], self.ids[rows])


def is_truth(labels: Any, task: str | None) -> bool:
    path = Path(labels) if isinstance(labels, str | os.PathLike) else None
    return task in VALUED or bool(path and (path.is_dir() or path.suffix.lower() == ".json"))


def read_truth(labels: Any, samples: Samples, named: bool, task: str | None) -> Truth:
    """`named` says that the samples' names are those of files. The result takes a sample's row."""
    if not isinstance(labels, str | os.PathLike):
        values = (
            labels
            if task == "text"
            else np.asarray(labels.cpu() if hasattr(labels, "cpu") else labels)
        )
        return _matched(values, None, samples, named)
    if not (path := Path(labels)).exists():
        raise Edge8Error(f"the labels {path} do not exist. Check the path.")
    with blamed_on(path):
        if path.is_dir():
            return _from_folder(path, samples, named, task)
        match path.suffix.lower():
            case ".json":
                return _from_coco(path, samples, named)
            case ".npy" | ".npz":
                array, *others = open_arrays(path).values()
                if others or not array.shape:
                    raise Edge8Error("it is not one array with a row for each sample. Save it so.")
                place = _matched(range(array.shape[0]), None, samples, named)
                return lambda row: array.part(place(row), 1)
        return (_from_lines if task == "text" else _from_table)(path, samples, named)


def _matched(values: Any, names: Sequence[str] | None, samples: Samples, named: bool) -> Truth:
    places = np.arange(len(values))
    places = (
        by_name(names, places, samples) if names and named else in_order(places, samples, named)
    )
    return lambda row: values[places[row]]


def _frame(samples: Samples, row: int) -> Frame:
    return samples.frame(row) if samples.frame else Frame()


def _boxes(rows: Sequence[Sequence[float]], frame: Frame) -> Boxes:
    """From rows of the corners, as shares of the picture, the class, the score and the id."""
    table = np.reshape(rows, (-1, 7))
    return Boxes(
        frame.place(table[:, :4]), table[:, 4].astype(int), table[:, 5], table[:, 6].astype(int)
    )


def _from_coco(path: Path, samples: Samples, named: bool) -> Truth:
    with blamed_on(
        path, "it is not in COCO's format", "It needs images, categories and annotations."
    ):
        record = json.loads(path.read_bytes())
        classes = {id_: i for i, id_ in enumerate(sorted(c["id"] for c in record["categories"]))}
        images = {image["id"]: image for image in record["images"]}
        rows: dict[Any, list[list[float]]] = {key: [] for key in images}
        for item in record["annotations"]:
            (left, top, width, height), image = item["bbox"], images[item["image_id"]]
            corners = np.divide(
                [left, top, left + width, top + height], [image["width"], image["height"]] * 2
            )
            kind = item["category_id"]
            rows[image["id"]].append([*corners, classes[kind], not item.get("iscrowd"), kind])
        names = [image["file_name"] for image in images.values()]
    own = _matched([*rows.values()], names, samples, named)
    return lambda row: _boxes(own(row), _frame(samples, row))


def _from_folder(folder: Path, samples: Samples, named: bool, task: str | None) -> Truth:
    files = walk(folder)
    texts = [file for file in files if file.suffix.lower() == ".txt" and file.stem != "classes"]
    files = texts or [file for file in files if file.suffix.lower() in IMAGES]
    if not files:
        raise Edge8Error("it holds no YOLO .txt files and no masks. Check the path.")
    names = [file.relative_to(folder).with_suffix("").as_posix() for file in files]
    if named and texts and task != "text":  # a picture without objects needs no file
        stems = {tails(name)[-1] for name in names}
        missing = [n for n in samples.names if tails(n)[-1].rpartition(".")[0] not in stems]
        if len(missing) == len(samples):
            raise Edge8Error("none of its files is named after a picture. Name them alike.")
        file_of = _matched([*files, *[None] * len(missing)], names + missing, samples, named)
    else:
        file_of = _matched(files, names, samples, named)

    def read(row: int) -> Any:
        with blamed_on(file := file_of(row), "it cannot be read as labels", "Mend or remove it."):
            if task == "text":
                return " ".join(map(str.strip, read_lines(file))).strip()
            if texts:
                lines = filter(None, map(str.split, read_lines(file) if file else ()))
                return _boxes([*map(_yolo_row, lines)], _frame(samples, row))
            with Image.open(file) as image:
                upright = ImageOps.exif_transpose(image)
                if task == "image":
                    return np.asarray(upright.convert("L" if upright.mode == "L" else "RGB"))
                return _frame(samples, row).mask(_mask(upright))

    return read


def _yolo_row(cells: Sequence[str]) -> list[float]:
    """A class, and then a box's centre and size, or an outline's points."""
    kind, numbers = int(float(cells[0])), np.array(cells[1:], float)
    if len(numbers) < 4 or numbers[:4].max() > 1.01:
        raise Edge8Error("a line is not a class and four shares of the picture's size. Mend it.")
    if len(numbers) > 4 and len(numbers) % 2 == 0 and numbers.max() <= 1.01:
        points = numbers.reshape(-1, 2)
        return [*points.min(0), *points.max(0), kind, 1, kind]
    centre, size = numbers[:2], numbers[2:4]
    return [*(centre - size / 2), *(centre + size / 2), kind, 1, kind]


def _mask(image: Image.Image) -> Array:
    """A palette's indices, or grey levels."""
    levels = np.asarray(image).astype(np.int32)
    if levels.ndim == 3 and levels.shape[2] > 2 and (levels[..., :3] != levels[..., :1]).any():
        raise Edge8Error("its classes are colours. Save it with a palette, or in grey levels.")
    return levels[..., 0] if levels.ndim == 3 else levels


def _from_lines(path: Path, samples: Samples, named: bool) -> Truth:
    """A line for each sample; or a file's name, and then a tab or a comma, and its text."""
    lines = [line.rstrip("\r\n") for line in read_lines(path) if line.strip()]
    if path.suffix.lower() == ".csv":
        rows = [row.cells for row in open_sheet(path).rows()]
    elif all("\t" in line for line in lines):
        rows = [line.split("\t", 1) for line in lines]
    else:
        return _matched(lines, None, samples, named)
    rows = rows[1:] if rows and rows[0][0].lower() in FILE_HEADINGS else rows
    return _matched([row[-1] for row in rows], [row[0] for row in rows if row[1:]], samples, named)


def _from_table(path: Path, samples: Samples, named: bool) -> Truth:
    sheet = open_sheet(path)
    rows, file = [*sheet.rows()], sheet.column(FILE_HEADINGS)
    values, columns = [], [c for c in range(len(sheet.columns)) if c != file]
    mark = sheet.decimal_mark(columns, None)
    for row in rows:
        with blamed_on(f"line {row.line}", "it is not all numbers", "Head a column of names file."):
            values.append([to_number(row.cells[column], mark) for column in columns])
    names = None if file is None else [row.cells[file] for row in rows]
    return _matched(np.array(values), names, samples, named)
