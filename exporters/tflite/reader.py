"""Read a .tflite file's boundary, metadata and ops without running it."""

import re
from collections.abc import Collection, Sequence
from typing import Any, Literal

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers.table import Table

from edge8.exporters.boundary import METADATA_KEY, Metadata, Range, TensorSpec, covered
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.placement import PlacedOp, kernel_of
from edge8.exporters.runtimes.slots import Slot
from edge8.exporters.tflite.calls import FileOp, FileTensor
from edge8.exporters.tflite.file import TYPE_NAMES

OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
# Places in the vtables of a Model, a SubGraph and a Tensor.
SUBGRAPHS_FIELD, TENSORS_FIELD, TYPE_FIELD = 8, 4, 6


class TfliteFile:
    def __init__(self, content: bytes) -> None:
        if not schema.Model.ModelBufferHasIdentifier(content, 0):
            raise Edge8Error("it is not a TFLite file. Check that it was copied whole.")
        self.content = content
        self._model = schema.Model.GetRootAs(content)
        self._graph = self._model.Subgraphs(0)

    @property
    def metadata(self) -> Metadata | None:
        record = self.entry(METADATA_KEY)
        return Metadata.from_json(record) if record else None

    def entry(self, name: str) -> bytes | None:
        for entry in _vector(self._model, "Metadata"):
            if entry.Name() == name.encode():
                buffer = self._model.Buffers(entry.Buffer())
                if buffer.Offset() > 1:  # in a large file, data follows the flatbuffer
                    return self.content[buffer.Offset() :][: buffer.Size()]
                return bytes(buffer.DataAsNumpy())
        return None

    @property
    def inputs(self) -> list[Slot]:
        return self._slots("Inputs")

    @property
    def outputs(self) -> list[Slot]:
        return self._slots("Outputs")

    def check_fits_micro(self) -> None:
        """Micro takes weights that follow the flatbuffer for activations, and reads zeros."""
        if any(buffer.Offset() > 1 for buffer in _vector(self._model, "Buffers")):
            raise Edge8Error(
                "its weights lie outside the flatbuffer, where TFLite Micro does not look. "
                "Write it with them inside, as edge8 does."
            )

    def ops(self, every_subgraph: bool = False) -> list[FileOp]:
        count = self._model.SubgraphsLength() if every_subgraph else 1
        return [
            self._op(graph, graph.Operators(i))
            for graph in map(self._model.Subgraphs, range(count))
            for i in range(graph.OperatorsLength())
        ]

    def ranges(self) -> dict[str, Range]:
        """What the codes of each rounded value can hold."""
        tensors = _vector(self._graph, "Tensors")
        found = {
            index: covered(TYPE_NAMES[tensor.Type()], *rounding)
            for index, tensor in enumerate(tensors)
            if (rounding := _rounding(tensor))
        }
        for operator in _vector(self._graph, "Operators"):
            if self._op_name(operator) == "QUANTIZE" and operator.Outputs(0) in found:
                found.setdefault(operator.Inputs(0), found[operator.Outputs(0)])
        names = (name_in_source(_text(tensors[i].Name()), tensors[i].ShapeLength()) for i in found)
        return {name: span for (name, _), span in zip(names, found.values(), strict=True)}

    def placement(self) -> list[PlacedOp]:
        """How the ops run where there is no delegate."""

        def types(tensors: Sequence[FileTensor]) -> list[str]:
            return [tensor.type for tensor in tensors]

        return [
            PlacedOp(op.name, op.op, kernel_of(op.op, types(op.inputs), types(op.outputs)), False)
            for op in self.ops()
        ]

    def names_of(self, kind: str) -> set[str]:
        tensors = _vector(self._graph, "Tensors")
        return {_text(x.Name()) for x in tensors if TYPE_NAMES[x.Type()] == kind}

    def retyped(self, names: Collection[str], kind: str) -> bytes:
        """The same bytes, but for the type of these tensors, none of which is float32."""
        content = bytearray(self.content)
        graph = _item(Table(content, int.from_bytes(content[:4], "little")), SUBGRAPHS_FIELD, 0)
        for index, x in enumerate(_vector(self._graph, "Tensors")):
            if _text(x.Name()) in names:
                tensor = _item(graph, TENSORS_FIELD, index)
                place = tensor.Pos + tensor.Offset(TYPE_FIELD)
                content[place] = vars(schema.TensorType)[kind.upper()]
        return bytes(content)

    @property
    def tensor_count(self) -> int:
        return int(self._graph.TensorsLength())

    def ports(self, side: Literal["Inputs", "Outputs"]) -> list[FileTensor]:
        return [self._tensor(self._graph, index) for index in _vector(self._graph, side)]

    def _op_name(self, operator: Any) -> str:
        code = self._model.OperatorCodes(operator.OpcodeIndex())
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        custom = number == schema.BuiltinOperator.CUSTOM
        return _text(code.CustomCode()) if custom else OP_NAMES.get(number, f"BUILTIN_{number}")

    def _op(self, graph: Any, operator: Any) -> FileOp:
        inputs, outputs = (
            tuple(self._tensor(graph, index) for index in _vector(operator, side) if index >= 0)
            for side in ("Inputs", "Outputs")
        )
        name = _text(graph.Tensors(outputs[0].index).Name()) if outputs else ""
        options = schema.BuiltinOptionsCreator(
            operator.BuiltinOptionsType(), operator.BuiltinOptions()
        )
        return FileOp(name, self._op_name(operator), inputs, outputs, options)

    def _tensor(self, graph: Any, index: int) -> FileTensor:
        tensor = graph.Tensors(index)
        buffer, rounding = self._model.Buffers(tensor.Buffer()), tensor.Quantization()
        return FileTensor(
            TYPE_NAMES[tensor.Type()],
            tuple(_vector(tensor, "Shape")),
            rounding.ScaleLength() if rounding else 0,
            buffer.DataAsNumpy() if buffer.DataLength() else None,
            index,
        )

    def _slots(self, side: str) -> list[Slot]:
        signatures = [s for s in _vector(self._model, "SignatureDefs") if s.SubgraphIndex() == 0]
        names = {e.TensorIndex(): e.Name() for s in signatures[:1] for e in _vector(s, side)}
        slots = []
        for position, index in enumerate(_vector(self._graph, side)):
            tensor = self._graph.Tensors(index)
            name = _text(names.get(index) or tensor.Name()) or f"{side.lower()}_{position}"
            sizes = _vector(tensor, "ShapeSignature") or _vector(tensor, "Shape")
            shape = tuple(n if n >= 0 else f"axis_{axis}" for axis, n in enumerate(sizes))
            spec = TensorSpec(name, shape, np.dtype(TYPE_NAMES[tensor.Type()]))
            slots.append(Slot.plain(position, spec, *(_rounding(tensor) or ())))
        return slots


def name_in_file(name: str, order: Sequence[int]) -> str:
    """A tensor's name says in which order its axes are stored, as in `NAME@0231`."""
    return name if list(order) == sorted(order) else f"{name}@{''.join(map(str, order))}"


def name_in_source(name: str, rank: int) -> tuple[str, Sequence[int]]:
    """The inverse of `name_in_file`."""
    stem, _, digits = name.rpartition("@")
    if stem and sorted(digits) == [*map(str, range(rank))]:
        return stem, [*map(int, digits)]
    return name, range(rank)


def _rounding(tensor: Any) -> tuple[float, int] | None:
    found = tensor.Quantization()
    if not (
        found and found.ScaleLength() and re.fullmatch("u?int(8|16|32)", TYPE_NAMES[tensor.Type()])
    ):
        return None
    return found.Scale(0), found.ZeroPoint(0) if found.ZeroPointLength() else 0


def _vector(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(i) for i in range(getattr(table, f"{field}Length")())]


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def _item(table: Table, field: int, index: int) -> Table:
    return Table(table.Bytes, table.Indirect(table.Vector(table.Offset(field)) + 4 * index))
