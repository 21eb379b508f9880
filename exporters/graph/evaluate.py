"""Runs the canonical graph in torch, so that gradients can flow back through it."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from edge8.exporters.boundary import Array, without_batch
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.nodes import (
    attributes,
    captured,
    describe,
    is_used,
    name_of,
    op_of,
    rank,
)
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.table import entry, has
from edge8.exporters.runtimes.draws import random_nodes, seed
from edge8.exporters.runtimes.ort_session import OrtSession
from edge8.exporters.runtimes.session import Settings

# Sees each input and each node's result. A tensor that it returns takes the value's place.
Observer = Callable[[ir.Value, Tensor], Tensor | None]


def as_tensor(array: Array, device: str = "cpu") -> Tensor:
    """Share the array's memory, which nothing here writes to."""
    array = array.copy() if min(array.strides, default=0) < 0 else array
    tensor = from_dlpack(array).to(device)  # from_numpy warns of a read-only array
    # oneDNN convolves channel-last tensors without reordering them.
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def is_numeric(array: Any) -> bool:
    """Strings, sequences and 4-bit or 8-bit floats are not: only ONNX Runtime sees those."""
    return isinstance(array, np.ndarray) and array.dtype.char in "?bBhHiIlLqefd"


def _held(array: Any, device: str) -> Any:
    return as_tensor(array, device) if is_numeric(array) else array


class Evaluator:
    """Call it with a feed to get the outputs. It holds the graph as it was at construction."""

    def __init__(self, model: ir.Model, device: str = "cpu") -> None:
        self.model, self.device = model, device
        graph = model.graph
        self.constants: dict[ir.Value, Tensor] = {
            value: _held(value.const_value.numpy(), device)
            for value in graph.initializers.values()
            if value.const_value is not None
        }
        self._inputs = {node: [*node.inputs, *captured(node)] for node in graph}
        self._last_use = {value: node for node, inputs in self._inputs.items() for value in inputs}
        self._kernels = {node: kernel for node in graph if (kernel := _torch_kernel(node))}
        self._sessions: dict[ir.Node, OrtSession] = {}

    def __call__(self, feed: Mapping[str, Array], observe: Observer | None = None) -> list[Tensor]:
        outputs: list[Tensor] = []
        deque(self.stepwise(feed, outputs, observe), 0)
        return outputs

    def stepwise(
        self, feed: Mapping[str, Array], outputs: list[Tensor], observe: Observer | None = None
    ) -> Iterator[tuple[ir.Node, list[Any]]]:
        """Stops before each node with its operands, which may be changed. It fills `outputs`."""
        values: dict[ir.Value | None, Any] = {None: None}
        values.update(self.constants.items())

        def keep(value: ir.Value, result: Any) -> None:
            seen = observe(value, result) if observe and isinstance(result, Tensor) else None
            values[value] = result if seen is None else seen

        for value in self.model.graph.inputs:
            x: Any = feed[name_of(value)]
            x = x if isinstance(x, Tensor) else np.asarray(x)
            keep(value, _held(without_batch(x, rank(value)), self.device))
        for node, inputs in self._inputs.items():
            operands = [values[value] for value in inputs]
            yield node, operands
            results = self.run(node, operands)
            for value, result in zip(node.outputs, results, strict=False):
                keep(value, result)
            for read in inputs:
                if read and self._last_use[read] is node and not read.is_graph_output():
                    values.pop(read, None)
        outputs += [values[value] for value in self.model.graph.outputs]

    def run(self, node: ir.Node, operands: list[Any]) -> Sequence[Any]:
        try:
            kernel = self._kernels.get(node)
            if kernel and not any(isinstance(x, np.ndarray) for x in operands):
                try:
                    results = kernel(*operands)
                    return results if isinstance(results, tuple) else (results,)
                except NotImplementedError:
                    self._kernels.pop(node, None)
            return self._run_on_onnxruntime(
                node, dict(zip(self._inputs[node], operands, strict=True))
            )
        except Exception as fault:  # each runtime has exception classes of its own
            shapes = [tuple(operand.shape) for operand in operands if isinstance(operand, Tensor)]
            raise Edge8Error(
                f"{describe(node)} cannot run on operands of shape {shapes}: {fault}\n"
                "Check that the data suits the model, and that ONNX Runtime has this op."
            ) from fault

    def _run_on_onnxruntime(self, node: ir.Node, operands: dict[ir.Value | None, Any]) -> list[Any]:
        feed = {
            name_of(value): x.detach().cpu().contiguous().numpy() if isinstance(x, Tensor) else x
            for value, x in operands.items()
            if value is not None
        }
        if node not in self._sessions:
            self._sessions[node] = self._session(node, [v for v in operands if v], feed)
        results = iter(self._sessions[node].ort.run(None, feed))
        arrays = [next(results) if value.name else None for value in node.outputs]
        return [_held(array, self.device) for array in arrays]

    def _session(self, node: ir.Node, inputs: list[ir.Value], feed: dict[str, Any]) -> OrtSession:
        helper = onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            if hasattr(x, "dtype")
            else ir.serde.serialize_value(value)
            for value, (name, x) in zip(inputs, feed.items(), strict=True)
        ]
        outputs = [onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name]
        graph = helper.make_graph([ir.serde.serialize_node(node)], "node", declared, outputs)
        for drawing in random_nodes(graph):
            seed(drawing, len([n for n in self._sessions if has(n, Trait.RANDOM)]))
        opsets = [helper.make_opsetid(*entry) for entry in self.model.opset_imports.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self.model.ir_version)
        return OrtSession(model.SerializeToString(), Settings())


def _torch_kernel(node: ir.Node) -> Callable[..., Any] | None:
    evaluate, settings = entry(node).evaluate, attributes(node)
    if evaluate is None or (not has(node, Trait.SEVERAL) and any(map(is_used, node.outputs[1:]))):
        return None
    if op_of(node) == "Split":
        settings.setdefault("num_outputs", len(node.outputs))
    if inspect.isfunction(evaluate):
        try:
            inspect.signature(evaluate).bind(*node.inputs, **settings)
        except TypeError:
            return None
    return partial(evaluate, **settings)
