"""Emits ONNX nodes, and converts tensors between float and their encodings."""

import hashlib
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from edge8.exporters.boundary import Array, packed
from edge8.exporters.plan.choice import Weights
from edge8.exporters.plan.encoding import Encoding


@dataclass(frozen=True)
class OnnxTensor:
    """The value `name`, as the file holds it under `stored`: in float, or as codes."""

    name: str
    stored: str
    encoding: Encoding | None = None


def held(codes: Any, encoding: Encoding, signed: bool) -> Array:
    if signed:
        return np.asarray(codes, encoding.dtype)
    return np.asarray(np.asarray(codes, np.int32) + 2 ** (encoding.bits - 1), f"u{encoding.dtype}")


class OnnxBuilder:
    def __init__(self, graph: onnx.GraphProto, integer_only: bool, signed: bool = False) -> None:
        self.graph, self.integer_only, self.signed, self.bytes = graph, integer_only, signed, 0
        self.own_ops = False
        self._names: set[str] = set()
        self._blocks: dict[int, tuple[str, str]] = {}
        self._constants: dict[tuple[Any, ...], str] = {}
        self._converted: dict[tuple[str, Encoding | None], OnnxTensor] = {}
        self._dequantized: dict[tuple[str, Encoding], str] = {}

    def fresh(self, name: str) -> str:
        unique, count = name, 1
        while unique in self._names:
            unique, count = f"{name}#{count}", count + 1
        self._names.add(unique)
        return unique

    def constant(self, array: Any, meaning: Hashable = None) -> str:
        """Equal constants are stored once. Codes must also mean the same: QNN scales by name."""
        array = np.asarray(array, np.float32 if isinstance(array, float) else None)
        key = (array.dtype, array.shape, meaning, hashlib.sha1(array.tobytes()).digest())
        if key not in self._constants:
            self._constants[key] = self.fresh(f"#{len(self._constants)}")
            self.bytes += array.nbytes
            tensor = onnx.numpy_helper.from_array(array, self._constants[key])
            self.graph.initializer.add().CopyFrom(tensor)  # append serialises, and stops at 2 GB
        return self._constants[key]

    def emit(self, op: str, inputs: Sequence[Any], output: str, /, **attributes: Any) -> str:
        """Add a node. Its output gets the name asked for, if that is not taken."""
        output = self.fresh(output)
        if op == "DequantizeLinear" and self.integer_only and not isinstance(inputs[0], str):
            inputs = [self.constant(inputs[0], np.asarray(inputs[1]).tobytes()), *inputs[1:]]
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.graph.node.append(onnx.helper.make_node(op, names, [output], output, **attributes))
        return output

    def quantize(self, name: str, real: str, encoding: Encoding | None) -> OnnxTensor:
        if encoding is None:
            return OnnxTensor(name, real)
        inputs = [real, encoding.scale, held(encoding.zero_point, encoding, self.signed)]
        return OnnxTensor(name, self.emit("QuantizeLinear", inputs, f"{name}#quantized"), encoding)

    def real(self, tensor: OnnxTensor) -> str:
        """The name of the tensor in float, as an op of a QDQ file reads it."""
        if (encoding := tensor.encoding) is None:
            return tensor.stored
        if (key := (tensor.stored, encoding)) not in self._dequantized:
            inputs = [
                tensor.stored,
                encoding.scale,
                held(encoding.zero_point, encoding, self.signed),
            ]
            output = f"{tensor.name}#dequantized"
            self._dequantized[key] = self.emit("DequantizeLinear", inputs, output)
        return self._dequantized[key]

    def shielded(self, tensor: OnnxTensor) -> str:
        """The tensor in float, where ONNX Runtime cannot see that it was dequantised.

        Behind a DequantizeLinear it would round float weights on its own, merge two encodings
        into a third, and fail to fuse x·σ(x). Halving the scale and doubling is exact.
        """
        if tensor.encoding is None or self.integer_only:
            return self.real(tensor)
        half = OnnxTensor(f"{tensor.name}#half", tensor.stored, tensor.encoding.times(0.5))
        return self.emit("Mul", [self.real(half), 2.0], f"{tensor.name}#float")

    def convert(self, tensor: OnnxTensor, encoding: Encoding | None) -> OnnxTensor:
        """Round to an encoding. None asks for no rounding, so codes stay as they are."""
        if encoding is None or encoding == tensor.encoding:
            return tensor
        if (key := (tensor.stored, encoding)) not in self._converted:
            self._converted[key] = self.quantize(tensor.name, self.shielded(tensor), encoding)
        return self._converted[key]

    def literal(self, array: Any, encoding: Encoding | None) -> OnnxTensor:
        codes = held(encoding.encode(array), encoding, self.signed) if encoding else array
        stored = self.constant(codes, encoding)
        return OnnxTensor(stored, stored, encoding)

    def dequantized(self, weights: Weights, name: str, axis: int) -> str:
        """Weights as an integer kernel reads them."""
        inputs = [weights.codes, weights.scales, np.zeros(len(weights.scales), np.int8)]
        return self.emit("DequantizeLinear", inputs, f"{name}#weight", axis=axis)

    def expanded(self, codes: Array, scales: Array, name: str) -> str:
        """Weights for a float kernel. ONNX Runtime folds Cast and Mul as it loads the file, where
        a DequantizeLinear would run every time."""
        return self.emit(
            "Mul", [self.emit("Cast", [codes], f"{name}#codes", to=1), scales], f"{name}#weight"
        )

    def in_blocks(self, weights: Weights, name: str) -> tuple[str, str, dict[str, Any]]:
        """Codes and scales as ONNX Runtime's own ops take them, with their attributes.

        Its kernels round the input by block too, so even a row that has one scale is cut up.
        """
        (rows, width), scales = weights.codes.shape, weights.scales
        bits = 4 if scales.ndim == 2 else 8
        block = width // scales.shape[1] if bits == 4 else max(math.gcd(width, 64), 16)
        if (key := id(weights)) not in self._blocks:
            codes = np.pad(weights.codes, [(0, 0), (0, -width % block)]).view(np.uint8) + np.uint8(
                1 << bits - 1
            )
            stored = self.constant(
                (packed(codes) if bits == 4 else codes).reshape(rows, -1, block * bits // 8)
            )
            steps = self.emit(
                "Cast", [scales.reshape(rows, -1).astype(np.float16)], f"{name}#halves", to=1
            )
            self._blocks[key] = (
                stored,
                self.emit(
                    "Expand", [steps, np.array([rows, -(-width // block)])], f"{name}#scales"
                ),
            )
        return *self._blocks[key], {"bits": bits, "block_size": block, "domain": "com.microsoft"}

    def view(
        self, op: str, x: OnnxTensor, inputs: Sequence[Any], name: str, /, **rest: Any
    ) -> OnnxTensor:
        """Apply an op that keeps the encoding."""
        return self.quantize(name, self.emit(op, [self.real(x), *inputs], name, **rest), x.encoding)
