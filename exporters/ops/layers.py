"""Convolutions and linear layers, which have constant weights and a bias for each channel."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor
from torch.nn import functional as F

from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import attributes, constant_operand, op_of, operand, parameter
from edge8.exporters.onnx.builder import OnnxTensor, held
from edge8.exporters.onnx.site import OnnxSite
from edge8.exporters.ops.entry import Op, Scale, Trait
from edge8.exporters.plan.choice import Choice, Steps, Weights, integer_bias
from edge8.exporters.plan.encoding import CODES
from edge8.exporters.tflite.builder import (
    FLOAT32,
    Stored,
    integers,
    layer_operands,
    literal,
    plain,
    scaled,
)
from edge8.exporters.tflite.pieces import crop
from edge8.exporters.tflite.site import Lowering, Site, fixed
from edge8.exporters.tflite.windows import (
    NHWC,
    Ints,
    Window,
    as_image,
    frames_as_channels,
    from_image,
    image_shape,
    in_two_axes,
    torch_pads,
)

# Vela is slow at a convolution whose stride is longer.
LONGEST_STRIDE = 3


def is_layer(node: ir.Node | None) -> bool:
    """Whether the node is a convolution or a linear layer in canonical form."""
    return (
        node is not None
        and op_of(node) in OPS
        and all(constant_operand(node, position) is not None for position in (1, 2))
        and not {"auto_pad", "output_shape"} & set(node.attributes)
    )


def is_tied(node: ir.Node) -> bool:
    """Whether another layer has this one's weights. They are stored once only while they agree."""
    return is_layer(node) and len(operand(node, 1).consumers()) > 1


def reads_any_scale(node: ir.Node) -> bool:
    """Whether it is a layer whose own weights can undo a scale on each channel of its input."""
    return is_layer(node) and not is_tied(node) and op_of(node) != "ConvTranspose"


def is_depthwise(node: ir.Node) -> bool:
    """Whether the node is a convolution with one filter for each of several channels."""
    if op_of(node) != "Conv" or not is_layer(node):
        return False
    groups = attributes(node)["group"]
    return bool(groups > 1 and parameter(node, 1).shape[:2] == (groups, 1))


def is_pointwise(node: ir.Node) -> bool:
    """Whether a layer reads each row of channels on its own, as a matrix product does."""
    if not is_layer(node) or op_of(node) != "Conv":
        return is_layer(node) and op_of(node) == "Linear"
    settings = attributes(node)
    sizes = {*settings["strides"], settings["group"], *parameter(node, 1).shape[2:]}
    return sizes == {1} and not any(settings["pads"])


def layer_axis(node: ir.Node) -> int:
    """Where a layer's input and result have their channels."""
    return OPS[op_of(node)].channels or 0


def weight_matrix(node: ir.Node, codes: Array | None = None) -> Array:
    """A layer's weights, or their codes, with one row for each output channel."""
    weight = parameter(node, 1) if codes is None else codes
    if op_of(node) == "ConvTranspose":
        weight = weight.reshape(attributes(node)["group"], -1, *weight.shape[1:]).swapaxes(1, 2)
    return weight.reshape(len(parameter(node, 2)), -1)


def weight_from_matrix[T: (Array, Tensor)](node: ir.Node, matrix: T) -> T:
    """The inverse of `weight_matrix`."""
    shape = parameter(node, 1).shape
    if op_of(node) == "ConvTranspose":
        matrix = matrix.reshape(attributes(node)["group"], shape[1], -1, *shape[2:]).swapaxes(1, 2)
    return matrix.reshape(shape)


def by_column(node: ir.Node, vector: Array) -> Array:
    """Spread a value for each input channel over `[group, column]` of the weight matrix."""
    taps = int(np.prod(parameter(node, 1).shape[2:]))
    return np.repeat(vector, taps).reshape(attributes(node).get("group", 1), -1)


def spread_scales(node: ir.Node, weights: Weights) -> Array:
    """The scales of any node's weights, shaped to multiply the codes."""
    codes, scales = weights.codes, weights.scales
    if scales.ndim == codes.ndim:
        return scales.repeat(codes.shape[1] // scales.shape[1], 1)
    if op_of(node) != "ConvTranspose":
        return scales.reshape(scales.shape + (1,) * (codes.ndim - scales.ndim))
    groups = attributes(node)["group"]
    rows = np.repeat(scales.reshape(groups, -1), len(codes) // groups if groups > 1 else 1, 0)
    return rows.reshape(rows.shape + (1,) * (codes.ndim - 2))


def conv(
    x: Tensor, w: Tensor, b: Tensor, *, strides: Ints, pads: Ints, dilations: Ints, group: int
) -> Tensor:
    padding = list(pads[: len(pads) // 2])
    if padding != list(pads[len(padding) :]):
        x, padding = F.pad(x, torch_pads(pads)), [0] * len(padding)
    return torch.convolution(x, w, b, strides, padding, dilations, False, [0] * len(padding), group)


def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor,
    *,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    group: int,
    output_padding: Ints,
) -> Tensor:
    none = [0] * len(strides)
    y = torch.convolution(x, w, b, strides, none, dilations, True, output_padding, group)
    return F.pad(y, [-pad for pad in torch_pads(pads)])


def _weights(at: Site, w: Stored) -> Array:
    """What the file stores, in the source's layout."""
    return at.weights[1].codes if at.weights else fixed(w, "weight")


def _operands(at: Site, x: Stored, weight: Array, axis: int, b: Stored) -> list[Stored]:
    """The weight, which is laid out as TFLite wants with its channels on `axis`, and the bias."""
    out, planned, bias = at.out, at.weights.get(1), at.choice.bias
    if planned is None or bias is None:
        return [literal(weight), b]
    if at.choice.kernel.inputs:
        return layer_operands(x, weight, planned.scales, axis, bias)
    stored = scaled(weight, planned.scales, axis)
    return [
        out.emit("DEQUANTIZE", [stored], literal(weight), version=5, dtype=FLOAT32),
        literal(bias),
    ]


def _lacks_bias(at: Site | OnnxSite) -> bool:
    return at.choice.bias is not None and not at.choice.bias.any()


def _fully_connected(at: Site, x: Stored, weight: Array, b: Stored, **result: Any) -> Stored:
    dynamic = at.choice.kernel.dynamic
    options = schema.FullyConnectedOptionsT(keepNumDims=True, asymmetricQuantizeInputs=dynamic)
    inputs: list[Stored | int] = [x, *_operands(at, x, weight, 0, b)]
    if _lacks_bias(at) and not at.out.limited:
        inputs[2] = -1
    version = 12 if dynamic else 5
    return at.out.emit("FULLY_CONNECTED", inputs, x, options, version, encoding=at.writes, **result)


def linear_tflite(at: Site, x: Stored, w: Stored, b: Stored) -> Stored:
    return _fully_connected(at, at.out.last(x, -1), _weights(at, w), b, shape=at.shape)


def _frame_by_frame(
    lower: Lowering, at: Site, x: Stored, frames: Array, weight: Array, *rest: Any, **settings: Any
) -> Stored:
    """TFLite's CONV_3D has no integer kernel, so the taps in depth become channels of an image."""
    batch, channels, depth, *size = at.shape
    weights = {1: replace(at.weights[1], codes=weight)} if at.weights else {}
    flat = replace(at, weights=weights, shapes=((batch * depth, channels, *size),))
    images = frames_as_channels(at.out, x, frames, settings["group"])
    y = lower(flat, images, literal(weight), *rest, **settings)
    assert isinstance(y, Stored)
    return from_image(at, y)


def conv_tflite(
    at: Site,
    x: Stored,
    w: Stored,
    b: Stored,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    group: int,
) -> Stored:
    out, weight = at.out, _weights(at, w)
    if at.choice.kernel.dynamic:  # only this op gives each pixel a scale of its own
        matrix = weight.reshape(len(weight), -1)
        return _fully_connected(at, out.last(x, 1), matrix, b, shape=at.shape)
    if x.rank == 5:
        starts = np.arange(at.shape[2]) * strides[0] - pads[0]
        frames = np.add.outer(starts, np.arange(weight.shape[2]) * dilations[0])
        flat = weight.swapaxes(1, 2).reshape(len(weight), -1, *weight.shape[3:])
        window_2d = strides[1:], dilations[1:], [*pads[1:3], *pads[4:]]
        return _frame_by_frame(conv_tflite, at, x, frames, flat, b, *window_2d, group=group)
    x, window = as_image(out, x), Window.of(at, weight.shape[2:], strides, dilations, pads)
    x, padding = window.padded(out, x)
    weight = weight.reshape(image_shape(weight.shape))
    if group == x.shape[1] > 1:
        op, weight, axis = "DEPTHWISE_CONV_2D", weight.transpose(1, 2, 3, 0), 3
        options = schema.DepthwiseConv2DOptionsT(padding, depthMultiplier=at.shape[1] // group)
        version = 2 if max(dilations) > 1 else 1
    else:
        op, weight, axis = "CONV_2D", weight.transpose(0, 2, 3, 1), 0
        options, version = schema.Conv2DOptionsT(padding), 6 if group > 1 else 1
    options.strideH, options.strideW = window.strides
    options.dilationHFactor, options.dilationWFactor = window.dilations
    inputs = [x, *_operands(at, x, weight, axis, b)]
    y = out.emit(op, inputs, x, options, version, shape=window.result, encoding=at.writes)
    return from_image(at, y)


def conv_transpose_tflite(
    at: Site,
    x: Stored,
    w: Stored,
    b: Stored,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    group: int,
    output_padding: Ints,
) -> Stored:
    """TFLite's has no groups, dilation or padding: zeros in the kernel and a crop do for them."""
    out, weight = at.out, _weights(at, w)
    if x.rank == 5:
        reaches = np.arange(weight.shape[2]) * dilations[0] - pads[0]
        frames, rest = np.divmod(np.subtract.outer(np.arange(at.shape[2]), reaches), strides[0])
        flat = np.moveaxis(weight.reshape(group, -1, *weight.shape[1:]), 3, 1)
        return _frame_by_frame(
            conv_transpose_tflite, at, x, np.where(rest, -1, frames),
            flat.reshape(-1, *flat.shape[3:]), b, strides[1:], dilations[1:], pads[1:3],
            group=group, output_padding=(),
        )  # fmt: skip
    x, weight = as_image(out, x), weight.reshape(image_shape(weight.shape))
    (dy, dx), strides = in_two_axes(dilations), in_two_axes(strides)
    before, result = in_two_axes(pads[: len(dilations)], 0), image_shape(at.shape)
    reach = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], (dy, dx), strict=True)]
    starts = [(n - 1) * s for n, s in zip(x.shape[2:], strides, strict=True)]
    full = [max(starts[i] + reach[i], before[i] + result[2 + i]) for i in range(2)]
    dense = np.zeros(
        (result[1], full[0] - starts[0], full[1] - starts[1], x.shape[1]), weight.dtype
    )
    for i, part in enumerate(np.split(weight, group)):
        reads, writes = (slice(i * size, (i + 1) * size) for size in part.shape[:2])
        dense[writes, : reach[0] : dy, : reach[1] : dx, reads] = part.transpose(1, 2, 3, 0)
    kernel, bias = _operands(at, x, dense, 0, b)
    inputs = [integers([result[0], *full, result[1]]), kernel, x, bias]
    options = schema.TransposeConvOptionsT(schema.Padding.VALID, *strides[::-1])
    shape = (*result[:2], *full)
    y = out.emit("TRANSPOSE_CONV", inputs, x, options, 3, shape=shape, encoding=at.writes)
    return from_image(at, crop(out, y, (0, 0, *before), result))


def patches_as_rows(node: ir.Node, choice: Choice) -> Steps | None:
    """It is a convolution over large patches that tile the image."""
    if not choice.kernel.weights:
        return None
    settings, size = attributes(node), parameter(node, 1).shape[2:]
    plain = not any(settings["pads"]) and max(*settings["dilations"], settings["group"]) == 1
    tiles = tuple(settings["strides"]) == size and len(size) == 2
    return () if plain and tiles and min(size) > LONGEST_STRIDE else None


def conv_in_integers(at: Site, x: Stored, w: Stored, b: Stored, **settings: Any) -> Stored:
    if at.choice.form is None:
        return conv_tflite(at, x, w, b, **settings)
    out, (batch, depth, _, _), (height, width) = at.out, x.shape, w.shape[2:]
    rows, columns = at.shape[2:]
    x = out.arrange(crop(out, x, (0,) * 4, (batch, depth, rows * height, columns * width)), NHWC)
    strips = out.restate(x, (batch * rows, height, columns, width * depth), plain(4))
    shape = (batch, height * width * depth, rows, columns)
    patches = out.restate(out.arrange(strips, (0, 2, 1, 3)), shape, NHWC)
    codes = at.weights[1].codes.transpose(0, 2, 3, 1).reshape(at.shape[1], -1, 1, 1)
    at = replace(at, weights={1: replace(at.weights[1], codes=codes)})
    settings["strides"] = (1, 1)
    return conv_tflite(at, patches, w, b, **settings)


def _layer_onnx(at: OnnxSite, op: str, x: OnnxTensor, name: str, **settings: Any) -> OnnxTensor:
    out, weights, bias = at.out, at.weights.get(1), at.choice.bias
    if weights is None or bias is None:
        inputs = [out.shielded(x), parameter(at.node, 1), parameter(at.node, 2)]
    elif at.choice.reads and x.encoding:
        inputs = [out.real(x), out.dequantized(weights, at.name, int(op == "ConvTranspose"))]
        if out.integer_only or not _lacks_bias(at):
            codes, scales = integer_bias(bias, x.encoding, weights.scales)
            inputs.append(
                out.emit(
                    "DequantizeLinear", [codes.astype(np.int32), scales], f"{name}#bias", axis=0
                )
            )
    else:
        scales = spread_scales(at.node, weights)
        inputs = [out.shielded(x), out.expanded(weights.codes, scales, at.name), bias]
    return out.quantize(name, out.emit(op, inputs, name, **settings), at.writes)


def conv_onnx(at: OnnxSite) -> OnnxTensor | None:
    if not is_layer(at.node):
        return None
    return _layer_onnx(at, op_of(at.node), at.read(0), at.name, **attributes(at.node))


def _even_rows(node: ir.Node) -> bool:
    """Whether it reads a norm without a gain. One scale then suits all rows, which is faster."""
    norm = operand(node).producer()
    if norm is None or op_of(norm) not in ("RMSNorm", "LayerNormalization") or is_tied(node):
        return False
    return bool((parameter(norm, 1) == 1).all())


def _product_of_even_rows(at: OnnxSite, weights: Weights) -> OnnxTensor:
    """Unsigned weights cannot saturate."""
    codes, middle = (held(x, CODES, False) for x in (weights.codes.T, 0 * weights.scales))
    inputs = [at.out.shielded(at.read(0)), codes, weights.scales, middle]
    bias = [] if _lacks_bias(at) else [at.choice.bias]
    return at.finish("DynamicQuantizeMatMul", [*inputs, *bias], domain="com.microsoft")


def linear_onnx(at: OnnxSite) -> OnnxTensor:
    """Gemm has the integer kernel that takes a bias, but only for matrices."""
    out, x, name, shape = at.out, at.read(0), at.name, operand(at.node).shape
    width, depth = parameter(at.node, 1).shape
    weights = at.weights.get(1)
    if weights and out.own_ops and weights.scales.ndim == 1 and _even_rows(at.node):
        return _product_of_even_rows(at, weights)
    if weights and (out.own_ops or weights.scales.ndim == 2):
        *stored, settings = out.in_blocks(weights, name)
        bias = [] if _lacks_bias(at) else ["", "", at.choice.bias]
        return at.finish(
            "MatMulNBits",
            [out.shielded(x), *stored, *bias],
            K=depth,
            N=width,
            accuracy_level=4,
            **settings,
        )
    flat = shape is not None and len(shape) == 2
    rows = x if flat else out.view("Reshape", x, [np.array([-1, depth])], f"{name}#rows")
    result = name if flat else f"{name}#product"
    if at.choice.kernel.dynamic:
        y = OnnxTensor(result, _dynamic_product(at, out.real(rows), result))
    else:
        y = _layer_onnx(at, "Gemm", rows, result, transB=1)
    if flat:
        return y
    if shape is not None and sum(not isinstance(size, int) for size in shape[:-1]) <= 1:
        sizes = [size if isinstance(size, int) else -1 for size in shape[:-1]]
        return out.view("Reshape", y, [np.array([*sizes, width])], name)
    leading = out.emit("Shape", [x.stored], f"{name}#leading", end=-1)
    full = out.emit("Concat", [leading, np.array([width])], f"{name}#shape", axis=0)
    return out.view("Reshape", y, [full], name)


def _dynamic_product(at: OnnxSite, x: str, name: str) -> str:
    """Give each row a scale of its own. DynamicQuantizeLinear has one for the whole tensor."""
    out, bias, last, middle = at.out, at.choice.bias, np.array([1]), np.uint8(128)
    high = out.emit("ReduceMax", [x, last], f"{name}#high")
    low = out.emit("ReduceMin", [x, last], f"{name}#low")
    sides = [
        out.emit("Mul", [high, 1 / 127], f"{name}#above"),
        out.emit("Mul", [low, -1 / 128], f"{name}#below"),
    ]
    step = out.emit("Max", [*sides, 1e-30], f"{name}#step")
    steps = out.emit("Div", [x, step], f"{name}#steps")
    codes = out.emit("QuantizeLinear", [steps, 1.0, middle], f"{name}#codes")
    rounded = out.emit("DequantizeLinear", [codes, 1.0, middle], f"{name}#rounded")
    inputs = [rounded, out.dequantized(at.weights[1], name, axis=0)]
    product = out.emit("Gemm", inputs, f"{name}#unscaled", transB=1)
    if bias is None or not bias.any():
        return out.emit("Mul", [product, step], name)
    return out.emit("Add", [out.emit("Mul", [product, step], f"{name}#unbiased"), bias], name)


def _layer(evaluate: Callable[..., Tensor], tflite: Lowering, traits: Trait, **rest: Any) -> Op:
    return Op(evaluate, tflite, traits | Trait.LAYER, Scale.PRODUCT, data=1, weights=(1,), **rest)


OPS: dict[str, Op] = {
    "Conv": _layer(
        conv, conv_tflite, Trait.WINDOW, channels=1, integer_tflite=conv_in_integers,
        onnx=conv_onnx, forms={"patches as rows": patches_as_rows},
    ),
    "ConvTranspose": _layer(
        conv_transpose, conv_transpose_tflite, Trait.WINDOW, channels=1, onnx=conv_onnx
    ),
    "Linear": _layer(F.linear, linear_tflite, Trait.NONE, channels=-1, onnx=linear_onnx),
}  # fmt: skip
