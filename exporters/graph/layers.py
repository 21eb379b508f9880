"""Brings convolutions and matrix products to one form, and folds affine steps into them."""

import numpy as np
import onnx_ir as ir

from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import (
    add_constant,
    attributes,
    bypass,
    constant,
    constant_operand,
    insert,
    is_float,
    is_live,
    name_of,
    op_of,
    operand,
    parameter,
    rank,
    replace,
    set_constant,
    sole_reader,
)
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.indexing import is_embedding
from edge8.exporters.ops.layers import (
    by_column,
    is_layer,
    is_tied,
    weight_from_matrix,
    weight_matrix,
)
from edge8.exporters.ops.table import channel_axis, has, is_view


def make_linear_layers(graph: ir.Graph) -> None:
    """MatMul(x, W), Gemm(x, W, b)  =>  Linear(x, W[out, in], b[out])"""
    for node in graph:
        settings = attributes(node)
        if not has(node, Trait.PRODUCT) or not is_live(x := operand(node)):
            continue
        weight, bias = constant_operand(node, 1), constant_operand(node, 2)
        if weight is None or weight.ndim != 2 or settings.get("transA"):
            continue
        weight = weight if settings.get("transB") else weight.T
        if (alpha := settings.get("alpha", 1.0)) != 1:
            weight = alpha * weight
        if len(node.inputs) < 3 or node.inputs[2] is None:
            bias = np.zeros(1)
        if bias is not None and bias.shape[:-1] in ((), (1,)):
            bias = settings.get("beta", 1.0) * np.broadcast_to(bias.ravel(), len(weight))
            replace(node, "Linear", [x, weight, bias])


def tie_weights(graph: ir.Graph) -> None:
    """Equal weights, as in an unrolled loop or a table and its head  =>  one constant"""
    known: dict[tuple[object, ...], list[ir.Value]] = {}
    for node in (node for node in graph if is_layer(node) or is_embedding(node)):
        position = int(is_layer(node))
        weight = parameter(node, position)
        alike = known.setdefault((weight.shape, weight.flat[:64].tobytes()), [])
        if same := [v for v in alike if np.array_equal(np.asarray(constant(v)), weight)]:
            node.replace_input_with(position, same[0])
        else:
            alike.append(operand(node, position))


def spell_out_windows(graph: ir.Graph) -> None:
    """Give convolutions and pools explicit strides, pads, dilations, group and bias."""
    for node in graph:
        op, settings = op_of(node), attributes(node)
        if not has(node, Trait.WINDOW):
            continue
        if has(node, Trait.POOLS):
            kernel = settings["kernel_shape"]
            if len(node.outputs) == 1:
                settings.pop("storage_order", None)
        elif (weight := constant_operand(node, 1)) is not None:
            kernel = weight.shape[2:]
            settings = {"group": 1} | {k: v for k, v in settings.items() if k != "kernel_shape"}
            channels = len(weight) if op == "Conv" else weight.shape[1] * settings["group"]
            node.resize_inputs(3)
            if node.inputs[2] is None:
                node.replace_input_with(2, add_constant(node, np.zeros(channels)))
        else:
            continue
        ones = [1] * len(kernel)
        settings = {"strides": ones, "dilations": ones, "pads": [0, 0] * len(kernel)} | settings
        if op == "ConvTranspose":
            settings.setdefault("output_padding", [0] * len(kernel))
        if (mode := settings.pop("auto_pad", "NOTSET")).startswith("SAME"):
            pads = _same_pads(node, kernel, settings["strides"], settings["dilations"], mode)
            settings["pads"] = pads
            if pads is None:
                settings["auto_pad"] = mode
                del settings["pads"]
        node.attributes.clear()
        for attribute in ir.convenience.convert_attributes(settings):
            node.attributes.add(attribute)


def _same_pads(
    node: ir.Node, kernel: list[int], strides: list[int], dilations: list[int], mode: str
) -> list[int] | None:
    shape, totals = operand(node).shape, []
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        length = 0 if stride == 1 else shape[axis + 2] if shape else None
        reach = (size - 1) * dilation + 1
        if op_of(node) == "ConvTranspose":
            if reach < stride or {"output_padding", "output_shape"} & set(node.attributes):
                return None
            length = 0
        if not isinstance(length, int):
            return None
        totals.append(max(reach - (length % stride or stride), 0))
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == "SAME_UPPER" else more + less


def fold_padding(graph: ir.Graph) -> None:
    """Pad(zeros) -> Conv  =>  Conv(pads)"""
    for node in graph:
        pads = constant_operand(node, 1) if op_of(node) == "Pad" and is_view(node) else None
        conv = sole_reader(node.outputs[0])
        if pads is None or conv is None or op_of(conv) != "Conv" or not is_layer(conv):
            continue
        pads, zeros = pads.reshape(2, -1), attributes(node).get("mode", "constant") == "constant"
        if zeros and len(node.inputs) < 4 and pads.min() >= 0 and not pads[:, :2].any():
            total = pads[:, 2:].ravel() + attributes(conv)["pads"]
            conv.attributes.add(ir.AttrInt64s("pads", total.tolist()))
            conv.replace_input_with(0, operand(node))


def use_global_pools(graph: ir.Graph) -> None:
    """ReduceMean over every spatial axis  =>  GlobalAveragePool, which has integer kernels."""
    for node in graph:
        axes = constant_operand(node, 1) if op_of(node) == "ReduceMean" else None
        if axes is None or not is_live(x := operand(node)) or rank(x) != 4 or x.shape is None:
            continue
        if sorted(axes.ravel() % 4) == [2, 3]:
            if attributes(node).get("keepdims", 1):
                replace(node, "GlobalAveragePool", [x])
            else:
                pooled = insert(node, "GlobalAveragePool", [x], x, f"{name_of(node)}#pooled")
                pooled.shape = ir.Shape([*x.shape[:2], 1, 1])
                replace(node, "Flatten", [pooled])


def unfold_batch_norms(graph: ir.Graph) -> None:
    """BatchNormalization  =>  Mul, Add"""
    for node in graph:
        if op_of(node) != "BatchNormalization" or not is_float(x := operand(node)):
            continue
        if rank(x) is None or any(constant(value) is None for value in node.inputs[1:]):
            continue
        if not attributes(node).get("training_mode"):
            gain, bias, mean, variance = (parameter(node, i).astype(float) for i in range(1, 5))
            gain = gain / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
            shape = (-1,) + (1,) * ((rank(x) or 2) - 2)
            scaled = insert(node, "Mul", [x, gain.reshape(shape)], x, f"{name_of(node)}#gained")
            replace(node, "Add", [scaled, (bias - gain * mean).reshape(shape)])


def fold_affine_steps(graph: ir.Graph) -> None:
    """layer or norm -> (Transpose) -> Mul, Add, Sub or Div by a constant  =>  layer or norm"""
    for node in graph:
        op = op_of(node)
        if not has(node, Trait.ARITHMETIC) or len(node.inputs) < 2:
            continue
        x, other = operand(node, 0), operand(node, 1)
        if has(node, Trait.COMMUTES) and not is_live(x):
            x, other = other, x
        array, depth = constant(other), rank(x)
        if array is None or depth is None or not is_live(x) or array.ndim > depth:
            continue
        if op == "Div" and array.all():
            op, array = "Mul", 1 / array
            node = replace(node, op, [x, array])
        if op == "Div" or not np.isfinite(array).all() or sole_reader(x) is not node:
            continue
        array = array.reshape((1,) * (depth - array.ndim) + array.shape)
        gain, shift = np.ones_like(array), -array if op == "Sub" else array
        if _absorb(x, *((array, 0 * gain) if op == "Mul" else (gain, shift))):
            bypass(node, x)


def _absorb(value: ir.Value, gain: Array, shift: Array) -> bool:
    """Make `value` become `gain·value + shift` by changing constants upstream, if that can be."""
    node = value.producer()
    alone = sole_reader(value) is not None and len(value.uses()) == 1
    if node is None or not alone or not is_live(node.inputs[0]):
        return False
    op, x = op_of(node), operand(node)
    if (axis := channel_axis(node)) is not None:
        along = gain.shape[axis] == gain.size == len(parameter(node, 2 if is_layer(node) else 1))
        if not (along or gain.size == 1) or (op == "RMSNorm" and shift.any()):
            return False
        if is_tied(node) and (gain != 1).any():
            return False
        scale_outputs(node, gain.ravel(), shift.ravel())
        return True
    if op == "Transpose" and "perm" in node.attributes:
        back = np.argsort(attributes(node)["perm"])
        return _absorb(x, gain.transpose(back), shift.transpose(back))
    through = has(node, Trait.RESHAPES) or (op == "MatMul" and not shift.any())
    if through and gain.size == 1 and (depth := rank(x)):
        return _absorb(x, gain.reshape((1,) * depth), shift.reshape((1,) * depth))
    return False


def scale_outputs(node: ir.Node, gain: Array, shift: Array) -> None:
    """Make a layer or norm give `gain·y + shift`, by channel."""
    if (gain != 1).any() and is_layer(node):
        set_constant(node, 1, weight_from_matrix(node, gain[:, None] * weight_matrix(node)))
    elif (gain != 1).any():
        set_constant(node, 1, gain * parameter(node, 1))
    if op_of(node) != "RMSNorm":
        set_constant(node, 2, gain * parameter(node, 2) + shift)


def scale_inputs(node: ir.Node, gain: Array, shift: Array) -> None:
    """Make a layer that read `gain·x + shift`, by channel, give the same from `x`."""
    gains, shifts = by_column(node, gain)[:, None], by_column(node, shift)[:, :, None]
    weight = weight_matrix(node).reshape(len(gains), -1, gains.shape[-1])
    if shift.any():
        set_constant(node, 2, parameter(node, 2) + (weight @ shifts).ravel())
    set_constant(node, 1, weight_from_matrix(node, weight * gains))


def split_layers(graph: ir.Graph) -> None:
    """layer -> Split or Slices of its channels  =>  one layer for each part, with its own range"""
    for node in graph:
        y = node.outputs[0]
        if not is_layer(node) or op_of(node) == "ConvTranspose" or y.is_graph_output():
            continue
        parts = [_channel_parts(reader, node) for reader in y.consumers()]
        if attributes(node).get("group", 1) > 1 or is_tied(node) or not all(parts):
            continue
        for part, rows in (item for found in parts for item in found.items()):
            inputs = [operand(node), parameter(node, 1)[rows], parameter(node, 2)[rows]]
            result = insert(node, op_of(node), inputs, part, name_of(part), **attributes(node))
            part.replace_all_uses_with(result, replace_graph_outputs=True)


def _channel_parts(reader: ir.Node, layer: ir.Node) -> dict[ir.Value, slice]:
    depth = rank(layer.outputs[0])
    if depth is None or reader.graph is not layer.graph:
        return {}
    axis = depth - 1 if op_of(layer) == "Linear" else 1
    if op_of(reader) == "Split" and attributes(reader).get("axis", 0) % depth == axis:
        sizes = [part.shape[axis] if part.shape else None for part in reader.outputs]
        known = [size for size in sizes if isinstance(size, int) and size]
        if known == sizes:
            edges = np.cumsum([0, *known])
            return {part: slice(*edges[i : i + 2]) for i, part in enumerate(reader.outputs)}
    if op_of(reader) == "Slice" and len(reader.inputs) > 3:
        arrays = [constant(value) for value in reader.inputs[1:]]
        numbers = [int(array.item()) for array in arrays if array is not None and array.size == 1]
        if len(numbers) == len(arrays) and numbers[2] % depth == axis and numbers[3:] in ([], [1]):
            rows = slice(*numbers[:2])
            return {reader.outputs[0]: rows} if len(parameter(layer, 2)[rows]) else {}
    return {}
