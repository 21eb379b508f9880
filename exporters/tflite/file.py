"""The TFLite flatbuffer: tensors, operators, the signature and the metadata."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edge8.exporters.boundary import METADATA_KEY, Array, packed
from edge8.exporters.errors import Edge8Error
from edge8.exporters.tflite.operators import version_for

LARGEST_FILE = 2**31 - 2**26
TYPE_NAMES = {
    code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()
}


class _Packer(flatbuffers.Builder):  # type: ignore[misc]
    """Aligns data to 16 bytes, as the schema asks, and stores equal vectors once."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._vectors: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, x: Array) -> int:
        if x.dtype == np.uint8:
            self.Prep(16, x.size)
            return int(super().CreateNumpyVector(x))
        if (key := (x.dtype.str, x.tobytes())) not in self._vectors:
            self._vectors[key] = super().CreateNumpyVector(x)
        return self._vectors[key]


class Subgraph:
    """One signature. `codes` is the file's table of operators."""

    def __init__(self, codes: dict[str, Any]) -> None:
        self.inputs: dict[str, int] = {}
        self.outputs: dict[str, int] = {}
        self.tensors: list[Any] = []
        self.operators: list[Any] = []
        self.constants: dict[int, Array] = {}  # by tensor
        self.codes = codes

    def add_tensor(
        self,
        name: str,
        shape: Sequence[int],
        dtype: np.dtype[Any],
        scale: Any = None,
        zero_point: int = 0,
        axis: int = 0,
        data: Array | None = None,
    ) -> int:
        tensor = schema.TensorT(np.abs(np.array(shape, np.int32)), name=name, hasRank=True)
        if -1 in shape:
            tensor.shapeSignature = np.array(shape, np.int32)
        if not hasattr(schema.TensorType, dtype.name.upper()):
            raise NotImplementedError(f"TFLite has no {dtype.name} tensors")
        if 0 in shape and (data is None or dtype != np.int32):  # a scalar's shape is empty
            raise NotImplementedError("it has an empty tensor")
        tensor.type = getattr(schema.TensorType, dtype.name.upper())
        if scale is not None:
            scales = np.atleast_1d(scale).astype(np.float32)
            zeros = np.full(len(scales), zero_point, np.int64)
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=zeros, quantizedDimension=axis
            )
        if data is not None:
            self.constants[len(self.tensors)] = np.asarray(data, dtype)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def add_blocks(self, name: str, codes: Array, scales: Array) -> int:
        """Weights of four bits, two to a byte, with a scale for each block of a row."""
        steps = self.add_tensor(f"{name}#scales", scales.shape, np.dtype(np.float16), data=scales)
        index = self.add_tensor(name, codes.shape, np.dtype(np.int8))
        blocks = schema.BlockwiseQuantizationT(steps, -1, codes.shape[1] // scales.shape[1])
        kind = schema.QuantizationDetails.BlockwiseQuantization
        self.tensors[index].type = schema.TensorType.INT4
        self.tensors[index].quantization = schema.QuantizationParametersT(
            detailsType=kind, details=blocks
        )
        self.constants[index] = packed(codes.view(np.uint8))
        return index

    def make_unsigned(self, index: int) -> None:
        """Turn an int8 tensor into the uint8 one that means the same."""
        self.tensors[index].type = schema.TensorType.UINT8
        self.tensors[index].quantization.zeroPoint += 128

    def add_operator(
        self,
        op: str,
        inputs: Sequence[int],
        output: int | list[int],
        options: Any = None,
        version: int = 1,
    ) -> None:
        """`version` is what the options need; the types and ranks may raise it."""
        outputs = output if isinstance(output, list) else [output]
        ends = [self.tensors[index] for index in (inputs[0], outputs[0])]
        types = [TYPE_NAMES[end.type] for end in ends[: 2 if op in ("CAST", "QUANTIZE") else 1]]
        version = max(version, version_for(op, types, max(len(end.shape) for end in ends)))
        if op not in self.codes:
            code = getattr(schema.BuiltinOperator, op)
            self.codes[op] = schema.OperatorCodeT(min(code, 127), builtinCode=code)
        self.codes[op].version = max(self.codes[op].version, version)
        operator = schema.OperatorT(list(self.codes).index(op), list(inputs), outputs)
        if options is not None:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(
                schema.BuiltinOptions, type(options).__name__[:-1]
            )
        self.operators.append(operator)

    def narrow_indices(self) -> None:
        """Make int64 indices int32, for TFLite Micro has few kernels for int64. Biases stay."""
        for index, tensor in enumerate(self.tensors):
            if tensor.type == schema.TensorType.INT64 and tensor.quantization is None:
                tensor.type = schema.TensorType.INT32
                if (data := self.constants.get(index)) is not None:
                    self.constants[index] = np.asarray(data.clip(-(2**31), 2**31 - 1), np.int32)
        for operator in self.operators:
            if hasattr(operator.builtinOptions, "outputType"):
                operator.builtinOptions.outputType = schema.TensorType.INT32


def pack(subgraphs: Mapping[str, Subgraph], metadata: str) -> memoryview:
    model = schema.ModelT(3, description="edge8", buffers=[schema.BufferT()])
    model.subgraphs, model.signatureDefs, places = [], [], dict[bytes, int]()

    def place(data: Array) -> int:
        """Equal contents are stored once."""
        content = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        if (key := hashlib.sha1(content.data).digest()) not in places:
            places[key] = len(model.buffers)
            model.buffers.append(schema.BufferT(content))
        return places[key]

    for number, (name, graph) in enumerate(subgraphs.items()):
        for index, data in graph.constants.items():
            graph.tensors[index].buffer = place(data)
        sides, model.operatorCodes = (graph.inputs, graph.outputs), [*graph.codes.values()]
        indices = ([*side.values()] for side in sides)
        model.subgraphs.append(schema.SubGraphT(graph.tensors, *indices, graph.operators, name))
        ports = ([schema.TensorMapT(*port) for port in side.items()] for side in sides)
        model.signatureDefs.append(schema.SignatureDefT(*ports, name, number))
    record = place(np.frombuffer(metadata.encode(), np.uint8))
    model.metadata = [schema.MetadataT(METADATA_KEY, record)]
    if (size := sum(len(buffer.data) for buffer in model.buffers[1:])) > LARGEST_FILE:
        raise Edge8Error(
            f"the weights take {size / 1e9:.1f} GB, and a TFLite file holds 2 GB. "
            "Write an ONNX file instead."
        )
    # A packer that runs out of room copies itself into twice as much.
    tensors = [tensor for graph in subgraphs.values() for tensor in graph.tensors]
    scales = (t.quantization.scale for t in tensors if t.quantization)
    tables = 512 * len(tensors) + 12 * sum(len(own) for own in scales if own is not None)
    packer = _Packer(min(size + tables + 2**16, flatbuffers.Builder.MAX_BUFFER_SIZE))
    packer.Finish(model.Pack(packer), b"TFL3")
    return memoryview(packer.Bytes)[packer.Head() :]
