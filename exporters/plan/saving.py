"""A plan as readable JSON, with its tensors in a safetensors file beside it.

The JSON has a digest of all its own content and of each tensor, so an edit to either shows.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_type_hints

import msgspec
import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.json_format import MessageToDict, ParseDict
from onnx import helper
from safetensors.numpy import load_file, save_file

from edge8.exporters.boundary import Array
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.graph.nodes import (
    DOMAIN,
    constant,
    is_used,
    module_of,
    name_of,
    op_of,
    shape_of,
)
from edge8.exporters.graph.program import Program
from edge8.exporters.ops.versions import OWN_OPS
from edge8.exporters.plan.choice import Choice, Form, Step, Steps, Weights
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.formats import Kernel
from edge8.exporters.plan.plan import Plan
from edge8.exporters.targets.catalogue import find_target

FORMAT = 2
SUFFIX, TENSORS_SUFFIX = ".plan.json", ".safetensors"
AGAIN = "Save it again, with edge8 quantize --save-plan."
# The plan's fields that are stored as they are.
PLAIN = (
    "boundary",
    "preprocessing",
    "board",
    "forecasts",
    "notes",
    "offsets",
    "parts",
    "initial_state",
    "lengths",
    "own_ops",
    "time",
    "swaps",
)

Record = dict[str, Any]


class SavedPlan:
    """`text` has a line for each node and each tensor, for review and diffs."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.tensors = plan, dict[str, Array]()
        models = plan.program.signatures
        record = {
            "format": FORMAT,
            "target": plan.target and plan.target.name,
            **{name: _plain(getattr(plan, name)) for name in PLAIN},
            "unsigned": sorted(plan.unsigned),
            "state": plan.program.state,
            "signatures": {name: _outline(model) for name, model in models.items()},
            "nodes": [self._node(name, n) for name, model in models.items() for n in model.graph],
            "tensors": [
                self._tensor(name, v) for name, model in models.items() for v in _values(model)
            ],
        }
        record["digest"] = _digest(record, self.tensors)
        lines = (
            f"{json.dumps(key)}: "
            + (json.dumps(value) if key not in ("nodes", "tensors") else _in_lines(value))
            for key, value in record.items()
        )
        self.text = "{" + ",\n".join(lines) + "}\n"

    def save(self, path: Path) -> None:
        path.write_text(self.text, "utf-8")
        save_file(self.tensors, path.with_suffix(TENSORS_SUFFIX))

    def _node(self, signature: str, node: ir.Node) -> Record:
        choice, rounded = self.plan.choice(node), self.plan.rounded(node)
        arrays = {f"bias:{node.name}": choice.bias} if choice.bias is not None else {}
        for position, weights in rounded.items():
            name = name_of(node.inputs[position])
            arrays |= {f"codes:{name}": weights.codes, f"scales:{name}": weights.scales}
        self.tensors |= {key: np.asarray(array, order="C") for key, array in arrays.items()}
        return {
            "name": node.name,
            "module": module_of(node),
            "op": op_of(node),
            "kernel": choice.kernel.name,
            "reads": _plain(choice.reads),
            "writes": _plain(choice.writes),
            "form": choice.form and choice.form.name,
            **(
                {"weights": _digest(None, {k: self.tensors[k] for k in arrays})[:16]}
                if arrays
                else {}
            ),
            "signature": signature,
            "inputs": [value and value.name for value in node.inputs],
            "outputs": [value.name for value in node.outputs],
            "attributes": {name: _attribute(a) for name, a in node.attributes.items()},
            "formats": _plain(choice.kernel),
            "steps": [_plain(_respelt(step, INFINITIES)) for step in choice.steps],
        }

    def _tensor(self, signature: str, value: ir.Value) -> Record:
        """Float weights are left out where every reader has their codes."""
        exact = any(i not in self.plan.rounded(node) for node, i in value.uses())
        if (array := constant(value)) is not None and (exact or value.is_graph_output()):
            self.tensors[f"constant:{value.name}"] = np.asarray(array, order="C")
        declared = MessageToDict(ir.serde.serialize_value(value))
        return {"signature": signature, "constant": array is not None, "value": declared}


def load_plan(path: Path) -> Plan:
    with blamed_on(path, "it is damaged, or not a plan", AGAIN):
        record = json.loads(path.read_bytes())
        if record["format"] == 1:
            raise Edge8Error(
                f"a plan of format 1 holds no weights, and is for review only. {AGAIN}"
            )
        if record["format"] > FORMAT:
            raise Edge8Error("a later edge8 saved it. Upgrade to read it.")
        beside = path.with_suffix(TENSORS_SUFFIX)
        with blamed_on(beside.name, "its tensors cannot be read", "Keep the two files together."):
            tensors = load_file(beside)
        if record.pop("digest") != _digest(record, tensors):
            raise Edge8Error(f"it or {beside.name} was changed after it was saved. {AGAIN}")
        models = {name: _model(name, record, tensors) for name in record["signatures"]}
        names = [key.removeprefix("codes:") for key in tensors if key.startswith("codes:")]
        kinds = get_type_hints(Plan)
        return Plan(
            Program(models, tuple(map(tuple, record["state"]))),
            find_target(record["target"]),
            {node["name"]: _choice(node, tensors) for node in record["nodes"]},
            {name: Weights(tensors[f"codes:{name}"], tensors[f"scales:{name}"]) for name in names},
            unsigned=frozenset(record["unsigned"]),
            **{name: msgspec.convert(record[name], kinds[name]) for name in PLAIN},
        )


def _digest(record: Record | None, tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _plain(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=lambda number: number.item())


def _in_lines(records: list[Record]) -> str:
    return "[\n" + ",\n".join(map(json.dumps, records)) + "\n]"


def _values(model: ir.Model) -> Iterator[ir.Value]:
    graph = model.graph
    yield from (*graph.inputs, *(v for v in graph.initializers.values() if is_used(v)))
    yield from (value for node in graph for value in node.outputs if value.name)


def _outline(model: ir.Model) -> Record:
    sides = {"inputs": model.graph.inputs, "outputs": model.graph.outputs}
    names = {side: [value.name for value in values] for side, values in sides.items()}
    return names | {"ir_version": model.ir_version, "opsets": dict(model.opset_imports)}


def _attribute(attribute: ir.Attr) -> Any:
    """Whole numbers and text as they are, and anything else as protobuf spells it."""
    if attribute.type.name in ("INT", "INTS", "STRING") and attribute.value != ():
        return attribute.value
    return MessageToDict(ir.serde.serialize_attribute(attribute))


def _model(signature: str, record: Record, tensors: Mapping[str, Array]) -> ir.Model:
    outline = record["signatures"][signature]
    nodes, values = (
        [r for r in record[k] if r["signature"] == signature] for k in ("nodes", "tensors")
    )
    declared = {v["value"]["name"]: ParseDict(v["value"], onnx.ValueInfoProto()) for v in values}
    constants = [value["value"]["name"] for value in values if value["constant"]]
    inputs, outputs = ([declared[name] for name in outline[side]] for side in ("inputs", "outputs"))
    stand_ins = [
        onnx.TensorProto(name=name, data_type=onnx.TensorProto.FLOAT) for name in constants
    ]
    graph = helper.make_graph(
        [*map(_node, nodes)], "main", inputs, outputs, stand_ins, value_info=[*declared.values()]
    )
    model = ir.Model(ir.serde.deserialize_graph(graph), ir_version=outline["ir_version"])
    model.opset_imports.update(outline["opsets"])
    for name, value in model.graph.initializers.items():
        array = tensors.get(f"constant:{name}")
        array = np.broadcast_to(np.float32("nan"), shape_of(value)) if array is None else array
        value.const_value = ir.Tensor(array, name=name)
    return model


def _node(record: Record) -> onnx.NodeProto:
    domain, _, op = record["op"].rpartition(".")
    inputs = [name or "" for name in record["inputs"]]
    node = helper.make_node(op, inputs, record["outputs"], record["name"])
    node.domain = DOMAIN if record["op"] in OWN_OPS else domain
    node.metadata_props.add(key="module", value=record["module"])
    node.attribute.extend(
        ParseDict(a, onnx.AttributeProto())
        if isinstance(a, dict)
        else helper.make_attribute(name, a)
        for name, a in record["attributes"].items()
    )
    return node


def _choice(record: Record, tensors: Mapping[str, Array]) -> Choice:
    numbers = {text: number for number, text in INFINITIES.items()}
    steps = tuple(_respelt(step, numbers) for step in msgspec.convert(record["steps"], Steps))
    return Choice(
        msgspec.convert(record["formats"], Kernel),
        msgspec.convert(record["reads"], tuple[Encoding | None, ...]),
        msgspec.convert(record["writes"], Encoding | None),
        record["form"] and Form(record["form"], steps),
        tensors.get(f"bias:{record['name']}"),
    )


INFINITIES = {math.inf: "inf", -math.inf: "-inf"}  # which JSON has no numbers for


def _respelt(step: Step, spellings: Mapping[Any, Any]) -> Step:
    return replace(step, operands=tuple(spellings.get(o, o) for o in step.operands))
