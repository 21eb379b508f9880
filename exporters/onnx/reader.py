"""Reads which tensors of an .onnx file are rounded, and how, without running it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from edge8.exporters.boundary import Array, Range, covered
from edge8.exporters.ops.versions import DEQUANTIZE, QUANTIZE


class OnnxFile:
    """`rounding` has the scale and zero point of each tensor of codes that has one of each."""

    def __init__(self, path: Path) -> None:
        self.model = onnx.load(path, load_external_data=False)
        self.graph, self.rounding = self.model.graph, dict[str, tuple[float, Array]]()
        constants = {tensor.name: tensor for tensor in self.graph.initializer}
        for node in self.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                constants[node.output[0]] = node.attribute[0].t
        scalars = {
            name: onnx.numpy_helper.to_array(tensor, str(path.parent)).reshape(())
            for name, tensor in constants.items()
            if all(size == 1 for size in tensor.dims)
        }
        scalars[""] = np.zeros((), np.uint8)  # an absent zero point
        for node, _, codes in self._conversions():
            scale, zero_point = [*node.input, ""][1:3]
            if scale in scalars and zero_point in scalars:
                # The first is the codes' own: a later reader may take them at another scale.
                self.rounding.setdefault(codes, (float(scalars[scale]), scalars[zero_point]))

    def _conversions(self) -> Iterator[tuple[onnx.NodeProto, str, str]]:
        """Each with the names of its real side and of its codes."""
        for node in self.graph.node:
            if node.op_type == QUANTIZE:
                yield node, node.input[0], node.output[0]
            elif node.op_type == DEQUANTIZE:
                yield node, node.output[0], node.input[0]

    def ranges(self) -> dict[str, Range]:
        """What the codes of each rounded value can hold."""
        found = {
            real: covered(rounding[1].dtype, rounding[0], int(rounding[1]))
            for _, real, codes in self._conversions()
            if (rounding := self.rounding.get(codes)) and rounding[1].dtype.kind in "iu"
        }
        copies = (node for node in self.graph.node if node.op_type == "Identity")
        return found | {n.output[0]: found[n.input[0]] for n in copies if n.input[0] in found}

    def values(self) -> dict[str, str]:
        """For each value that depends on the input, the tensor that holds it once it is rounded."""
        weights = {tensor.name for tensor in self.graph.initializer}
        sources = {
            value.name: value.name for value in self.graph.input if value.name not in weights
        }
        results = {value.name for value in self.graph.output}
        live, rounded, readers = set(sources), set(), defaultdict(set)
        for node in self.graph.node:
            for name in node.input:
                readers[name].add(node.op_type)
        for node in self.graph.node:
            if not live.intersection(node.input):
                continue
            live.update(filter(None, node.output))
            source, first = node.input[0], node.output[0]
            if node.op_type == QUANTIZE and first in self.rounding and source not in rounded:
                rounded.add(source)
                # A second rounding of a dequantised value is no tensor of the source's.
                if source in sources and readers[source] == {QUANTIZE}:
                    sources[source] = first
                if first in results:
                    sources[first] = first
            elif node.op_type not in (QUANTIZE, DEQUANTIZE) or first in results:
                # The builder marks a value's codes, and what a float op reads of them, in this way.
                sources |= {re.sub("#(quantized|float)$", "", n): n for n in node.output if n}
        return sources
