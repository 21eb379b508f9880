"""What a model's own metadata says of its task and its preprocessing."""

import ast
import json
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
from flatbuffers import number_types
from flatbuffers.table import Table

from edge8.exporters.tflite.reader import TfliteFile

ULTRALYTICS_TASKS = {
    "classify": "classification",
    **dict.fromkeys(("detect", "segment", "pose"), "detection"),
}
# Members of unions in TFLite's metadata_schema.fbs.
NORMALIZATION, IMAGE, BOUNDING_BOX = 1, 2, 3


@dataclass(frozen=True)
class Hints:
    """`names` are the classes or characters, by column. `images` are fields of `DataOptions`."""

    task: str | None = None
    names: tuple[str, ...] = ()
    images: Mapping[str, Any] = field(default_factory=dict)
    tokenizer: Path | None = None
    extractor: Callable[[], Any] | None = None  # makes what turns sound into features
    sample_rate: int | None = None  # of the sound that the model makes


def hints_of_file(path: Path) -> Hints:
    if path.suffix.lower() == ".onnx":
        return hints_of_onnx(onnx.load(path, load_external_data=False))
    if zipfile.is_zipfile(path):  # Ultralytics appends an archive
        with zipfile.ZipFile(path) as archive:
            for name in {"metadata.json", "temp_meta.txt"}.intersection(archive.namelist()):
                return _of_properties(_literal(archive.read(name).decode()) or {})
    content = TfliteFile(path.read_bytes()).entry("TFLITE_METADATA")
    return _of_task_library(content) if content else Hints()


def hints_of_onnx(model: onnx.ModelProto) -> Hints:
    hints = _of_properties({entry.key: entry.value for entry in model.metadata_props})
    suppresses = any(node.op_type == "NonMaxSuppression" for node in model.graph.node)
    return Hints("detection") if suppresses and not hints.task else hints


def _of_properties(properties: Mapping[str, Any]) -> Hints:
    if characters := properties.get("character"):  # PaddleOCR's, between a blank and a space
        names = ("", *characters.splitlines(), " ")
        return Hints("text", names, {"preprocess": "signed", "bgr": True})
    if "ultralytics" not in str(properties.get("author")).lower():
        return Hints()
    task = ULTRALYTICS_TASKS.get(properties.get("task", ""))
    size, names = (_literal(str(properties.get(key))) for key in ("imgsz", "names"))
    images: dict[str, Any] = {"preprocess": "unit", "letterbox": task != "classification"}
    if size:
        images |= (
            {"resize": min(size), "crop": (*size,)}
            if task == "classification"
            else {"resize": (*size,)}
        )
    return Hints(task, (*map(str, dict(names or {}).values()),), images)


def _literal(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return read(text)
    return None


def _of_task_library(content: bytes) -> Hints:
    """The metadata of MediaPipe's and TensorFlow Hub's models. LiteRT has no classes for it."""
    root = Table(content, int.from_bytes(content[:4], "little"))
    images, kinds = {}, set()
    for graph in _tables(root, 3)[:1]:
        for unit in (unit for tensor in _tables(graph, 2)[:1] for unit in _tables(tensor, 4)):
            if _kind(unit) == NORMALIZATION and (options := _table(unit, 1)):
                mean, std = (
                    options.GetVectorAsNumpy(number_types.Float32Flags, options.Offset(slot)) / 255
                    for slot in (4, 6)
                )
                images = {"mean": (*mean.tolist(),), "std": (*std.tolist(),)}
        for tensor in _tables(graph, 3):
            kinds.add(_kind(described) if (described := _table(tensor, 3)) else 0)
    return Hints("detection" if BOUNDING_BOX in kinds else None, images=images)


def _table(parent: Table, number: int) -> Table | None:
    offset = parent.Offset(4 + 2 * number)
    return Table(parent.Bytes, parent.Indirect(parent.Pos + offset)) if offset else None


def _tables(parent: Table, number: int) -> list[Table]:
    offset = parent.Offset(4 + 2 * number)
    places = range(parent.VectorLen(offset) if offset else 0)
    return [Table(parent.Bytes, parent.Indirect(parent.Vector(offset) + 4 * i)) for i in places]


def _kind(table: Table) -> int:
    """The member of the union that comes first in the table."""
    return int(table.GetSlot(4, 0, number_types.Uint8Flags))
