"""A .pt2 file as a source, read without running anything that it holds.

`torch.export.load` unpickles weights, constants and example inputs, loads compiled libraries,
evaluates shape expressions and guards as Python, imports modules that the call signature names,
and pastes names into generated source. So only the graph's JSON and the raw tensors are read
here, and torch sees the JSON after every string in it has passed a list of what is allowed.
"""

import ast
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch.export.pt2_archive import PT2ArchiveReader

from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.sources.exported import open_program
from edge8.exporters.sources.limits import ALREADY_QUANTIZED, check_node_count, check_tensor_size
from edge8.exporters.sources.source import Source
from edge8.exporters.sources.torch_internals import deserialize, is_dispatched, scalar_type

OTHER_CALLS = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_)"
    r"|math\.(ceil|floor|trunc)|torch\.sym_(int|float|ite|max|min|not|sqrt)"
    r"|torch\.ops\.higher_order\.(cond|while_loop|scan|wrap_with_(autocast|set_grad_enabled))"
)
SHAPE_WORDS = re.compile(
    r"[suz]f?\d+|true|false|Symbol|Integer|Float|Rational|Add|Mul|Pow|Max|Min|Abs|And|Or|Not"
    r"|Equality|Unequality|(Strict)?(Less|Greater)Than|(Floor|Ceil|Clean|FloatTrue|IntTrue)Div"
    r"|(Python)?Mod|(Floor|Ceil|Trunc|Round)ToInt|(Trunc)?ToFloat|PowByNatural|FloatPow"
)
SHAPE_SYNTAX = (ast.Expression, ast.Call, ast.keyword, ast.Load, ast.UnaryOp, ast.USub)
PATH_FIELDS = ("parameter_name", "buffer_name", "tensor_constant_name", "fqn")
CPU = {"type": "cpu", "index": None}


def open_pt2(path: Path) -> Source:
    damaged = "it is truncated, damaged, or not from torch.export.save of torch 2.9 or later"
    with blamed_on(path, damaged, "Copy or export it again."):
        archive = PT2ArchiveReader(str(path))
        graph = _vetted_program(json.loads(archive.read_bytes("models/model.json")))
        program = deserialize(graph, _tensors(archive, "weights"), _tensors(archive, "constants"))
    return open_program(program, path)


def _unsafe(what: str) -> Edge8Error:
    return Edge8Error(
        f"it holds {what}, which could run code, so it is not loaded. Give the model as an .onnx "
        "file, or as package.module:factory with --weights."
    )


def _tensors(archive: PT2ArchiveReader, kind: str) -> dict[str, torch.Tensor]:
    if f"data/{kind}/model.pt" in archive.get_file_names():
        raise _unsafe(f"pickled {kind}")
    listing = json.loads(archive.read_bytes(f"data/{kind}/model_{kind}_config.json"))
    tensors: dict[str, torch.Tensor] = {}
    for name, entry in listing["config"].items():
        if entry["use_pickle"]:
            raise _unsafe(f"the pickled object {name!r}")
        meta = entry["tensor_meta"]
        sizes, strides = ([axis["as_int"] for axis in meta[key]] for key in ("sizes", "strides"))
        check_tensor_size(name, sizes)
        dtype = scalar_type(meta["dtype"])
        data = bytearray(archive.read_bytes(f"data/{kind}/{entry['path_name']}"))
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        tensor = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        is_parameter = entry["is_param"]
        tensors[_word(name, path=True)] = (
            torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
        )
    return tensors


def _vetted_program(program: dict[str, Any]) -> dict[str, Any]:
    module = program["graph_module"]
    check_node_count(len(module["graph"]["nodes"]))
    fields = module.pop("treespec_namedtuple_fields", {})
    root = module["module_call_graph"][0]
    trees = {side: json.loads(root["signature"].pop(side))[1] for side in ("in_spec", "out_spec")}
    module = _vetted({**module, "module_call_graph": [root]})
    module["module_call_graph"][0]["signature"] |= {
        side: json.dumps([1, _plain_tree(tree, fields)]) for side, tree in trees.items()
    }
    numbers = {
        key: program[key] for key in ("opset_version", "range_constraints", "schema_version")
    }
    return {"graph_module": module, "verifiers": _vetted(program["verifiers"]), **numbers}


def _vetted(value: Any, field: str = "") -> Any:
    match field, value:
        case _, list():
            return [_vetted(item, field) for item in value]
        case "metadata", dict():
            return {key: value[key] for key in value.keys() & {"nn_module_stack"}}
        case "device" | "as_device", dict():
            return CPU
        case "tensor_values" | "sym_int_values" | "sym_bool_values" | "sym_float_values", dict():
            return {_word(name): _vetted(item) for name, item in value.items()}
        case _, dict():
            return {_word(key): _vetted(item, key) for key, item in value.items()}
        case "target" | "as_operator", str():
            return _operator(value)
        case "expr_str", str():
            return _shape_expression(value)
        case "as_string" | "as_strings", str():
            return value  # generated source quotes these
        case "as_float" | "as_floats", "Infinity" | "-Infinity" | "NaN":
            return value
        case _, str():
            return _word(value, path=field in PATH_FIELDS)
    return value


def _word(text: str, path: bool = False) -> str:
    if not re.fullmatch(r"[\w.\-/ ]*" if path else r"\w*", text):
        raise _unsafe(f"the name {text[:80]!r}")
    return text


def _operator(target: str) -> str:
    if "quantize" in target:
        raise Edge8Error(ALREADY_QUANTIZED.format(f"it calls {target[:80]!r}"))
    # The dispatcher's ops compute on tensors, but for one. TorchScript's, also in aten, do more.
    op = re.fullmatch(r"torch\.ops\.(aten|prims)\.(?!from_file)(\w+)\.(\w+)", target)
    if op and is_dispatched(f"{op[1]}::{op[2]}.{op[3]}".removesuffix(".default")):
        return target
    if OTHER_CALLS.fullmatch(target):
        return target
    raise _unsafe(f"a call to {target[:80]!r}")


def _shape_expression(text: str) -> str:
    def allowed(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return bool(SHAPE_WORDS.fullmatch(node.id))
        if isinstance(node, ast.Constant):  # sympy parses strings again
            return bool(
                re.fullmatch(r"[suz]f?\d+|-?[\d.]+(e[+-]?\d+)?|True|False", str(node.value))
            )
        return isinstance(node, SHAPE_SYNTAX)

    tree = ast.parse(text, mode="eval")
    if not all(map(allowed, ast.walk(tree))):
        raise _unsafe(f"the shape expression {text[:80]!r}")
    return ast.unparse(tree)


def _plain_tree(tree: dict[str, Any], namedtuples: dict[str, Any]) -> dict[str, Any]:
    """The same nesting and field names in tuples and dicts, which need no import."""
    if tree["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    children = [_plain_tree(child, namedtuples) for child in tree["children_spec"]]
    context = tree["context"]
    if tree["type"] == "collections.namedtuple":
        keys = namedtuples.get(context, {}).get("field_names")
    else:
        keys = json.loads(context) if isinstance(context, str) else None
    if isinstance(keys, list) and keys and isinstance(keys[0], list):  # a dataclass
        keys = keys[0]
    if not isinstance(keys, list) or len(keys) != len(children):
        return {"type": "builtins.tuple", "context": "null", "children_spec": children}
    names = [re.sub(r"\W", "_", str(key)) for key in keys]
    return {"type": "builtins.dict", "context": json.dumps(names), "children_spec": children}
