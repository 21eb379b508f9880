"""Conversion to the one opset: upward by ONNX's converter, downward by ops' function bodies."""

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from edge8.exporters.errors import Edge8Error
from edge8.exporters.ops.versions import CHANGED_SINCE_18
from edge8.exporters.sources.source import silenced

OPSET = 21
OLDEST_OPSET = 11

# Newer ops that the standard defines without a body.
BODIES = {
    "Expm1": "e = Exp(x) y = Sub(e, one)",
    "Log1p": "sum = Add(x, one) y = Log(sum)",
}


def convert_opset(model: ir.Model) -> None:
    """The model's functions must be inlined already."""
    version = model.opset_imports.get("", OPSET)
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= version <= newest:
        raise Edge8Error(
            f"it uses opset {version}, and edge8 reads {OLDEST_OPSET} to {newest}. "
            f"Export it again with opset {OPSET}."
        )
    if version > OPSET:
        _lower(model, version)
    elif version < OPSET and (
        version < 18 or any(node.op_type in CHANGED_SINCE_18 for node in model.graph.all_nodes())
    ):
        _raise(model, version)
    model.opset_imports[""] = OPSET
    for node in model.graph.all_nodes():
        node.version = None


def _schema(node: ir.Node, version: int) -> onnx.defs.OpSchema | None:
    known = node.domain == "" and onnx.defs.has(node.op_type, version)
    return onnx.defs.get_schema(node.op_type, version) if known else None


def _raise(model: ir.Model, version: int) -> None:
    from onnxscript import version_converter

    for node in model.graph.all_nodes():
        if node.domain == "" and not _schema(node, version):
            raise Edge8Error(
                f"its node {node.name!r} is a {node.op_type}, which opset {version} does not "
                "have. Export it again with standard ops."
            )
    # The converter rebuilds the nodes, and keeps only their outputs' names.
    notes = {node.outputs[0].name: node.metadata_props for node in model.graph.all_nodes()}
    with silenced():  # it announces its fallback, which is the usual path
        version_converter.convert_version(model, OPSET, fallback=True)
    if model.opset_imports[""] != OPSET:
        raise Edge8Error(
            f"ONNX cannot convert it from opset {version}. Export it again with opset {OPSET}."
        )
    for node in model.graph.all_nodes():
        node.metadata_props.update(notes.get(node.outputs[0].name, {}))


def _lower(model: ir.Model, version: int) -> None:
    while newer := [node for node in model.graph.all_nodes() if not _make_older(node, version)]:
        common.ShapeInferencePass(strict_mode=False)(model)  # a body depends on its inputs' types
        bodies = {node: _body(node, version) for node in newer}
        if stuck := [f"{n.op_type} ({n.name})" for n, body in bodies.items() if body is None]:
            raise Edge8Error(
                f"opset {OPSET} cannot express these nodes of opset {version}: "
                f"{', '.join(stuck)}. Export it again with opset {OPSET}."
            )
        for index, (node, body) in enumerate(bodies.items()):
            assert body is not None
            # A body leaves undefined the optional outputs that its node does not ask for.
            defined = [name for inner in body.node for name in inner.output]
            body.output[:] = [
                name if name in defined else body.input[0]
                for name in body.output[: len(node.outputs)]
            ]
            function = ir.serde.deserialize_function(body)
            function.opset_imports[""] = version
            function.domain, function.name = node.domain, node.op_type = "edge8", f"body{index}"
            for inner in function.all_nodes():
                inner.metadata_props.update(node.metadata_props)
            model.functions[function.identifier()] = function
        common.InlinePass()(model)
        common.NameFixPass()(model)


def _make_older(node: ir.Node, version: int) -> bool:
    """Drop the newer attributes that have their default values. Returns whether that is enough."""
    new, old = _schema(node, version), _schema(node, OPSET)
    if new is None or old is None:
        return new is None
    defaults = _defaults(new)
    added = [name for name in node.attributes if name not in old.attributes]
    if len(node.inputs) > old.max_input or any(
        name not in defaults or node.attributes[name].value != defaults[name].value
        for name in added
    ):
        return False
    for name in added:
        del node.attributes[name]
    return True


def _defaults(schema: onnx.defs.OpSchema) -> dict[str, ir.Attr]:
    return {
        name: ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.name
    }


def _body(node: ir.Node, version: int) -> onnx.FunctionProto | None:
    schema = onnx.defs.get_schema(node.op_type, version)
    node.attributes.update({**_defaults(schema), **node.attributes})
    if node.op_type in BODIES:
        one = "unit = Constant<value_float = 1.0>() one = CastLike(unit, x)"
        text = f'<opset_import: ["" : {OPSET}]> f(x) => (y) {{ {one} {BODIES[node.op_type]} }}'
        return onnx.parser.parse_function(text)
    if schema.has_function:  # type: ignore[attr-defined]
        return schema.function_body
    if not schema.has_context_dependent_function:  # type: ignore[attr-defined]
        return None
    types = [
        (ir.serde.serialize_value(value).type if value else onnx.TypeProto()).SerializeToString()
        for value in node.inputs
    ]
    proto = ir.serde.serialize_node(node).SerializeToString()
    body = schema.get_context_dependent_function(proto, types)  # type: ignore[attr-defined]
    return onnx.FunctionProto.FromString(body) if body else None
