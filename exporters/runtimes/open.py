"""Open any .onnx or .tflite file on the runtime that it was written for."""

import platform
from os import PathLike
from pathlib import Path
from typing import Any

from edge8.exporters.boundary import METADATA_KEY, Metadata, TensorSpec
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.onnx.reader import OnnxFile
from edge8.exporters.runtimes.draws import seeded
from edge8.exporters.runtimes.lite_session import LiteSession
from edge8.exporters.runtimes.micro import MicroSession
from edge8.exporters.runtimes.ort_session import OrtSession, beside, dtype_of
from edge8.exporters.runtimes.qnn import QnnSession
from edge8.exporters.runtimes.runner import Runner
from edge8.exporters.runtimes.session import Session, Settings
from edge8.exporters.runtimes.slots import Slot
from edge8.exporters.targets.catalogue import GENERAL, TARGETS
from edge8.exporters.targets.target import Runtime, Target
from edge8.exporters.tflite.reader import TfliteFile


def check_model_file(path: Path) -> None:
    if not path.is_file():
        raise Edge8Error(f"{path}: there is no such file. Check the path.")
    if path.suffix.lower() not in (".onnx", ".tflite"):
        raise Edge8Error(f"{path}: only .onnx and .tflite files can be run. Give one of those.")


def open_file(
    path: str | PathLike[str], *, like: Runner | None = None, target: str | None = None
) -> Runner:
    """Open a file from any tool.

    `like` is the float model's runner: another tool's file takes its names, order and layouts
    from it. `target` overrides the one in the file's metadata.
    """
    check_model_file(path := Path(path))
    with blamed_on(path, "the runtime cannot load it"):
        runner = (_open_onnx if path.suffix.lower() == ".onnx" else _open_tflite)(path, target)
        if like:
            runner.align(like)
    return runner


def _target_of(path: Path, metadata: Metadata | None, target: str | None) -> Target:
    name = target or (metadata and metadata.target)
    return TARGETS.get(name or "", GENERAL[path.suffix.lower()])


def _open_onnx(path: Path, name: str | None) -> Runner:
    session = OrtSession(path, Settings())
    if content := seeded(path):
        session = OrtSession(content, Settings(), beside(path))
        session.random = True
    record = session.ort.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
    metadata = Metadata.from_json(record) if record else None
    sides = [[*map(_spec, side)] for side in (session.ort.get_inputs(), session.ort.get_outputs())]
    narrow = any(s.dtype.kind in "iu" and s.dtype.itemsize <= 2 for side in sides for s in side)
    found = OnnxFile(path).rounding if narrow and not record else {}
    rounding = {name: (scale, int(zero_point)) for name, (scale, zero_point) in found.items()}
    inputs, outputs = (
        [Slot.plain(i, spec, *rounding.get(spec.name, (None, 0))) for i, spec in enumerate(side)]
        for side in sides
    )
    target = _target_of(path, metadata, name)
    if target.runtime == Runtime.QNN:
        target.require()
        session = QnnSession(path)
    elif target.signed_activations and not session.random:
        # This fuses the graph as on Arm. On x86 its kernels are then exact, but slow.
        session = OrtSession(path, Settings(), {"session.qdqisint8allowed": "1"})
        session.emulated = platform.machine().lower() not in ("aarch64", "arm64")
    return Runner(path, target, session, inputs, outputs, metadata)


def _spec(argument: Any) -> TensorSpec:
    sizes = enumerate(argument.shape)
    shape = tuple(f"axis_{axis}" if size is None else size for axis, size in sizes)
    return TensorSpec(argument.name, shape, dtype_of(argument))


def _open_tflite(path: Path, name: str | None) -> Runner:
    file = TfliteFile(path.read_bytes())
    target = _target_of(path, file.metadata, name)
    if target.runtime == Runtime.MICRO:
        target.require()
        session: Session = MicroSession(path, file)
    else:
        xnnpack, reference = (target.runtime == r for r in (Runtime.XNNPACK, Runtime.REFERENCE))
        session = LiteSession(file.content, Settings(), xnnpack, reference=reference)
    return Runner(path, target, session, file.inputs, file.outputs, file.metadata)
