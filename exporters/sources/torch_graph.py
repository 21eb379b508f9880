"""From PyTorch to an ONNX graph with the user's names on it."""

import dataclasses
import gc
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from edge8.exporters.boundary import Array
from edge8.exporters.sources.limits import check_nodes
from edge8.exporters.sources.nearest import pin_nearest_rows
from edge8.exporters.sources.source import silenced
from edge8.exporters.sources.standard import axis_name
from edge8.exporters.sources.tensors import map_tensors, values
from edge8.exporters.sources.torch_internals import export_unoptimized

UNEXPORTABLE = "torch cannot export it"
REMEDY = (
    "Rewrite that step with standard tensor operations that do not branch on values, or export "
    "the model to ONNX yourself."
)


def export_graph(
    model: torch.nn.Module | torch.export.ExportedProgram,
    arguments: tuple[torch.Tensor, ...] = (),
    dynamic_shapes: Any = None,
    copy: bool = True,
) -> ir.Model:
    with _quick_and_quiet():
        graph = export_unoptimized(model, arguments, dynamic_shapes)
    check_nodes(graph)
    pin_nearest_rows(graph.graph)
    _widen_indices(graph.graph)
    # The exported tensors share memory with the module, which its user may go on training.
    map_tensors(
        graph,
        lambda tensor: ir.Tensor(np.array(tensor.numpy(), copy=copy or None), name=tensor.name),
    )
    return graph


def _widen_indices(graph: ir.Graph) -> None:
    """torch.istft scatters at int32 places, and ONNX takes only int64."""
    for node in [node for node in graph if node.op_type == "ScatterND"]:
        cast = ir.node("Cast", [node.inputs[1]], {"to": ir.DataType.INT64.value})
        graph.insert_before(node, cast)
        node.replace_input_with(1, cast.outputs[0])


def named_tensors(result: Any, path: tuple[str, ...] = ()) -> list[tuple[str, torch.Tensor]]:
    """The tensors in what a model returns. Anything else, such as a cache object, is left out.

    >>> x = torch.ones(1)
    >>> [name for name, _ in named_tensors({"logits": x, "hidden": (x, x), "loss": None})]
    ['logits', 'hidden_0', 'hidden_1']
    """
    if isinstance(result, torch.Tensor):
        stem = () if path and not path[0].isdigit() else ("output",)
        return [("_".join((*stem, *path)), result)]
    if isinstance(result, Mapping):
        parts = dict(result)
    elif dataclasses.is_dataclass(result):
        parts = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif isinstance(result, tuple | list):
        parts = dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    else:
        return []
    return [leaf for key, part in parts.items() for leaf in named_tensors(part, (*path, str(key)))]


def name_boundary(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Name the inputs, the outputs, and the dynamic axes, which torch calls s77 and the like."""
    graph, taken = model.graph, set(inputs)
    for value, name in zip(graph.inputs, inputs, strict=True):
        value.name = name
    for index, (value, name) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        if value.producer() is None or value in graph.outputs[:index]:
            copy = ir.node("Identity", [value])
            graph.append(copy)
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            value = graph.outputs[index] = copy.outputs[0]
        while name in taken:
            name += "_out"
        taken.add(name)
        value.name = name
    symbols: dict[str, str] = {}
    for value in graph.inputs:
        for index, axis in enumerate(value.shape or ()):
            if not isinstance(axis, int):
                name = axis_name(str(value.name), index) if index else "batch"
                symbols.setdefault(str(axis.value), name)

    def renamed(axis: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(axis, int):
            return axis
        text = axis.value or ""
        return symbols.get(text) or re.sub(r"\w+", lambda s: symbols.get(s[0], s[0]), text) or None

    for value in values(model) if symbols else ():
        if value.shape is not None:
            value.shape = ir.Shape(map(renamed, value.shape))


def to_array(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy().copy()


@contextmanager
def _quick_and_quiet() -> Iterator[None]:
    """Recording stack traces and collecting garbage slow an export, and serve nothing here."""
    collecting, traceless = gc.isenabled(), torch.fx.config.do_not_emit_stack_traces
    torch.fx.config.do_not_emit_stack_traces = True
    gc.disable()
    try:
        with silenced(), redirect_stderr(StringIO()):  # torch prints the partial graph if it fails
            yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = traceless
        if collecting:
            gc.enable()
