"""Writes a plan, whose shapes are fixed, as a TFLite file."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from edge8.exporters.boundary import Feed, Port
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.evaluate import is_numeric
from edge8.exporters.graph.nodes import (
    attributes,
    constant,
    describe,
    is_float,
    is_used,
    name_of,
    shape_of,
)
from edge8.exporters.graph.program import Program
from edge8.exporters.graph.shapes import fix_shapes, needs_64_bits
from edge8.exporters.ops.entry import Scale, Trait, same_axes
from edge8.exporters.ops.table import STEPS, entry, has
from edge8.exporters.plan.choice import Choice, Step, Steps
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.plan import Plan
from edge8.exporters.targets.catalogue import names_where
from edge8.exporters.tflite.builder import Builder, Detour, Stored, literal, plain
from edge8.exporters.tflite.calls import FileOp
from edge8.exporters.tflite.detours import DETOURS
from edge8.exporters.tflite.elementwise import clamp, unary
from edge8.exporters.tflite.file import Subgraph, pack
from edge8.exporters.tflite.ports import read_by_convolution, written_by_convolution
from edge8.exporters.tflite.reader import name_in_file
from edge8.exporters.tflite.site import Lowering, Site
from edge8.exporters.tflite.windows import NHWC, window_settings


def write_tflite(plan: Plan, path: Path) -> None:
    codes: dict[str, Any] = {}
    writers = {k: _Writer(plan, model, codes) for k, model in plan.program.signatures.items()}
    main = next(iter(writers.values()))
    metadata = plan.metadata(
        *(starmap(main.port, side.items()) for side in (main.inputs, main.outputs))
    )
    for writer in writers.values() if plan.target and plan.target.wide_bits else ():
        writer.out.file.narrow_indices()
    path.write_bytes(pack({name: writer.out.file for name, writer in writers.items()}, metadata))


def check_ops(model: ir.Model, example: Feed) -> None:
    """Raise now what `write_tflite` would raise after calibration."""
    model = fix_shapes(model, example)
    _Writer(Plan(Program.of(model)), model, {})


class _Writer:
    """Lowers one signature, as it is made."""

    def __init__(self, plan: Plan, model: ir.Model, codes: dict[str, Any]) -> None:
        limited = plan.target and plan.target.kernel_limits
        self.plan, self.graph = plan, model.graph
        self.out = Builder(Subgraph(codes), self._detour if limited else None)
        self.tensors: dict[ir.Value, Stored] = {}
        self.inputs: dict[str, Stored] = {}
        self.outputs: dict[str, Stored] = {}
        faults = []

        def attempt(step: Callable[[Any], None], item: Any, label: str) -> None:
            try:
                step(item)
            except NotImplementedError as reason:
                faults.append(f"  {label}: {reason}")

        for value in self.graph.inputs:
            attempt(self.declare_input, value, f"input {value.name!r}")
        for node in self.graph:
            attempt(self.write, node, describe(node))
        for value in () if faults else self.graph.outputs:
            attempt(self.declare_output, value, f"output {value.name!r}")
        if faults:
            others = names_where(lambda target: not target.fixed_shapes)
            raise Edge8Error(
                "TFLite cannot run these nodes:\n" + "\n".join(faults) + "\nRewrite them with "
                f"supported ops (see docs/ops.md), or use --target {others}, which takes any op."
            )

    def _detour(self, call: FileOp) -> Detour | None:
        limit = self.plan.target and self.plan.target.broken_limit(call)
        return DETOURS[limit.detour] if limit else None

    def declare_input(self, value: ir.Value) -> None:
        name, like = name_of(value), self._tensor(value)
        order = NHWC if like.rank == 4 and read_by_convolution(value) else like.order
        self.out.scope = name
        x = self.out.declare(replace(like, order=order, encoding=self.plan.boundary.get(name)))
        self.inputs[name] = self.tensors[value] = x
        if name in self.plan.unsigned:
            self.tensors[value] = self.out.emit("QUANTIZE", [x], x)
        self._name_port(x, name, self.out.file.inputs)

    def declare_output(self, value: ir.Value) -> None:
        name, out = name_of(value), self.out
        out.scope, y = name, self._tensor(value)
        y = out.convert(y, self.plan.boundary.get(name))
        order = NHWC if y.rank == 4 and written_by_convolution(value) else plain(y.rank)
        fed = [self.inputs[x].order for x, result in self.plan.program.state if result == name]
        y = out.arrange(y, next(iter(fed), order))
        if name in self.plan.unsigned:
            y = out.emit("QUANTIZE", [y], y)
        elif y.data is not None or y.index in (
            *out.file.inputs.values(),
            *out.file.outputs.values(),
        ):
            y = out.emit("RESHAPE", [y, literal(y.stored_shape, np.int32)], y)
        self._name_port(y, name, out.file.outputs)
        self.outputs[name] = y

    def _name_port(self, x: Stored, name: str, side: dict[str, int]) -> None:
        # A signature may give an output the name of an input, which a graph cannot.
        self.out.file.tensors[x.index].name, side[name.removesuffix("#next")] = name, x.index
        if name in self.plan.unsigned:
            self.out.file.make_unsigned(x.index)

    def port(self, name: str, x: Stored) -> Port:
        if x.encoding is None:
            return Port(name, x.order)
        offset = 128 if name in self.plan.unsigned else 0
        return Port(name, x.order, x.encoding.scale, x.encoding.zero_point + offset)

    def _tensor(self, value: ir.Value) -> Stored:
        """What a failed node would have made stands in for it, so that every fault is found."""
        if is_numeric(array := constant(value)):
            return literal(array)
        is_tensor = isinstance(value.type, ir.TensorType) and array is None
        if not (is_tensor and value.dtype and value.shape is not None):
            raise NotImplementedError("it needs a type that TFLite's ops do not take")
        sizes = shape_of(value)
        return self.tensors.get(value) or Stored(sizes, plain(len(sizes)), value.dtype.numpy())

    def write(self, node: ir.Node) -> None:
        out, op, choice = self.out, entry(node), self.plan.choice(node)
        values = [value for value in (*node.inputs, *node.outputs) if value and value.name]
        unsized = any(-1 in self._tensor(value).shape for value in values)
        lower = (choice.writes and op.integer_tflite) or op.tflite
        if unsized and not (op.axes is same_axes and not op.unsized and op.scale != Scale.KEPT):
            lower = op.unsized or (lower if has(node, Trait.REDUCES | Trait.LOCATES) else None)
        if lower is None and unsized and op.tflite:
            raise NotImplementedError("the input's values decide the length of its tensors")
        if lower is None:
            raise NotImplementedError("edge8 has no TFLite form of this op")
        out.scope, first = name_of(node), len(out.file.tensors)
        out.narrowed = bool(self.plan.target and self.plan.target.wide_bits)
        operands = [
            out.convert(self._tensor(value), choice.read(position)) if value else None
            for position, value in enumerate(node.inputs)
        ]
        if unsized:
            operands = [x and out.arrange(x, plain(x.rank)) for x in operands]
        shapes = tuple(self._tensor(value).shape if value.name else () for value in node.outputs)

        def run(steps: Steps, /, **results: Stored) -> Stored:
            y = next(iter(results.values()))
            for step in steps:
                given = [results[o] if isinstance(o, str) else literal(o) for o in step.operands]
                y = results[step.name] = _write_step(site, step, given)
            return y

        site = Site(out, node, choice, self.plan.rounded(node), shapes, run)
        slides = has(node, Trait.WINDOW)
        settings = window_settings(site, *filter(None, operands)) if slides else attributes(node)
        _check_schema(lower, site, operands, settings)
        results = lower(site, *operands, **settings)
        results = results if isinstance(results, list) else [results]
        if out.narrowed and needs_64_bits(node):
            raise NotImplementedError("its whole numbers need 64 bits, and its kernel has 32")
        if any(map(is_used, node.outputs[len(results) :])):
            raise NotImplementedError("edge8 writes only its first result")
        for value, y in zip(node.outputs, results, strict=False):
            if is_used(value):
                y = replace(y, shape=shape_of(value)) if unsized else y
                assert y.shape == shape_of(value), describe(node)
                self.tensors[value] = y = out.convert(y, choice.writes if is_float(value) else None)
                if y.index >= first and y.data is None:
                    name = name_of(value) + "#exact" * value.is_graph_output()
                    out.file.tensors[y.index].name = name_in_file(name, y.order)


def _check_schema(lower: Lowering, site: Site, operands: list[Any], settings: Any) -> None:
    signature = inspect.signature(lower)
    try:
        signature.bind(site, *operands, **settings)
    except TypeError:
        unknown = ", ".join(name for name in settings if name not in signature.parameters)
        case = f"the attribute {unknown}" if unknown else "these operands and attributes"
        raise NotImplementedError(f"edge8 has no TFLite form of it with {case}") from None


def _write_step(at: Site, step: Step, operands: list[Stored]) -> Stored:
    """A float step reads floats; an integer one reads codes, numbers included."""
    out, encoding = at.out, step.encoding
    match step:
        case Step(op="Clip", operands=(_, float(low), float(high))) if encoding:
            # TFLite Micro's RELU6 does not rescale, and no runtime's MAXIMUM does.
            x = out.convert(operands[0], encoding)
            return unary(out, "RELU6", x) if (low, high) == (0, 6) else clamp(out, x, low, high)
    for i, x in enumerate(operands):
        if encoding is None or x.data is not None:
            operands[i] = out.convert(x, encoding and Encoding.of_constant(x.data, encoding.bits))
    lower = STEPS[step.op].tflite
    assert lower
    y = lower(replace(at, choice=Choice(writes=encoding)), *operands, **step.attributes)
    assert isinstance(y, Stored)
    return y
