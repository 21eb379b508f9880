"""Bring a graph from any source into one form: float32, opset 21, flat, with everything named."""

import re
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from edge8.exporters.boundary import Array, Feed, TensorSpec
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.runner import Runner
from edge8.exporters.sources.limits import check_tensor_size
from edge8.exporters.sources.opset import convert_opset
from edge8.exporters.sources.quantizers import spell_out_quantizers
from edge8.exporters.sources.source import Captured
from edge8.exporters.sources.tensors import to_float32, values

IR_VERSION = 10
PROTOBUF_BYTES = 2**31 - 2**26  # what one file holds, less room for the nodes
ANONYMOUS_AXIS = re.compile(r"|\?|\*|None|-1|unk__\d+")
# The last scope is the node's own name, and the one before it the innermost module.
INNERMOST_SCOPE = re.compile(r"'([^']*)', '[^']*'\]$")


def standardize(model: ir.Model) -> bool:
    """Returns whether types or quantisers were changed, which makes the source a poor reference."""
    common.RemoveInitializersFromInputsPass()(model)
    model.ir_version = IR_VERSION
    if model.functions:
        common.InlinePass()(model)
    for node in model.graph.all_nodes():
        _keep_only_module_path(node)
    model.graph.sort()
    common.NameFixPass()(model)
    _forget_anonymous_axes(model)
    _name_axes(model.graph.inputs, first="batch")
    convert_opset(model)
    retyped = to_float32(model)
    common.NameFixPass()(model)
    common.ShapeInferencePass(strict_mode=False)(model)
    retyped |= spell_out_quantizers(model)
    _forget_anonymous_axes(model)
    _name_axes(model.graph.outputs)
    for value in values(model):
        check_tensor_size(value.name, value.shape)
        value.metadata_props.clear()
    model.metadata_props.clear()
    model.graph.metadata_props.clear()
    return retyped


def specs(boundary: Sequence[ir.Value]) -> tuple[TensorSpec, ...]:
    for value in boundary:
        if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
            raise Edge8Error(
                f"{value.name!r} is not a tensor of numbers. Export it with tensors in and out."
            )
    return tuple(
        TensorSpec(
            str(value.name),
            tuple(axis if isinstance(axis, int) else str(axis.value) for axis in value.shape or ()),
            value.dtype.numpy(),
        )
        for value in boundary
        if value.dtype
    )


def captured(
    model: ir.Model,
    stem: str,
    run: Callable[[Feed], list[Array]] | None = None,
    original: Path | None = None,
) -> Captured:
    """Without `run` the float file is the reference; without `original` that file is the graph."""

    def float_file(folder: Path) -> Path:
        return original or _save_folded(model.clone(), folder / f"{stem}.float.onnx")

    @cache
    def runner() -> Runner:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return open_file(float_file(Path(folder)))

    inputs, outputs = specs(model.graph.inputs), specs(model.graph.outputs)
    reference = run or (lambda feed: runner().run(feed))
    return Captured(model.clone(), inputs, outputs, reference, float_file)


def _save_folded(model: ir.Model, path: Path) -> Path:
    """ONNX Runtime does the fusing when it loads the file, once the constants are folded."""
    from onnxscript import optimizer

    optimizer.fold_constants(model)
    common.RemoveUnusedNodesPass()(model)
    tensors = [value.const_value for value in model.graph.initializers.values()]
    size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    path.parent.mkdir(parents=True, exist_ok=True)
    ir.save(model, path, external_data=f"{path.name}.data" if size > PROTOBUF_BYTES else None)
    return path


def _forget_anonymous_axes(model: ir.Model) -> None:
    """A placeholder such as "?" would otherwise claim that unrelated axes are equal."""
    for value in values(model):
        if value.shape is not None and not value.shape.is_static():
            axes = [axis if isinstance(axis, int) else axis.value for axis in value.shape]
            value.shape = ir.Shape([None if ANONYMOUS_AXIS.fullmatch(str(a)) else a for a in axes])
        elif value.shape is not None and -1 in value.shape.dims:
            value.shape = ir.Shape([None if axis == -1 else axis for axis in value.shape])


def _name_axes(boundary: Sequence[ir.Value], first: str | None = None) -> None:
    for value in boundary:
        if value.shape is not None:
            value.shape = ir.Shape(
                axis
                if isinstance(axis, int) or axis.value
                else (first if first and index == 0 else axis_name(str(value.name), index))
                for index, axis in enumerate(value.shape)
            )


def axis_name(tensor: str, index: int) -> str:
    return re.sub(r"\W", "_", tensor) + f"_axis{index}"


def _keep_only_module_path(node: ir.Node) -> None:
    scope = INNERMOST_SCOPE.search(node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
    path = scope[1] if scope else node.metadata_props.get("module") or _path_in_name(node)
    node.metadata_props.clear()
    node.meta.clear()
    node.doc_string = None
    if path:
        node.metadata_props["module"] = path


def _path_in_name(node: ir.Node) -> str:
    """torch's older exporter calls the node of `layer1.0.conv` /layer1/layer1.0/conv/Conv."""
    path: list[str] = []
    for scope in node.name.split("/")[1:-1] if node.name and node.name.startswith("/") else ():
        if path and scope.startswith(f"{path[-1]}."):
            path.pop()
        path.append(scope)
    return ".".join(path)
