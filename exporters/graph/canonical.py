"""Brings a captured model to the canonical form that calibration and the writers rely on."""

import math
from collections.abc import Callable
from functools import reduce, wraps

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants

from edge8.exporters.graph import activations, attention, einsum, layers, norms, tidying
from edge8.exporters.graph.checking import Check, float_run, rewrite_checked
from edge8.exporters.graph.nodes import (
    DOMAIN,
    attributes,
    constant,
    insert,
    is_live,
    name_of,
    op_of,
    operand,
    replace,
)
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.layers import is_layer
from edge8.exporters.ops.table import entry, has

# A few bytes of ONNX can describe a vast constant; past this size it stays a node.
LARGEST_EXPANSION = 1 << 22
MOST_FOLDINGS = 8


def fork_before_layers(graph: ir.Graph) -> None:
    """norm -> x -> layers and others  =>  the layers read Identity(x)

    The layers' copy can then be scaled and rounded while a residual path keeps the exact one.
    """
    for node in graph:
        if not has(node, Trait.NORM) or not is_live(x := node.outputs[0]):
            continue
        readers = [r for r in x.consumers() if is_layer(r) and r.graph is graph]
        if readers and len(readers) < len(x.consumers()):
            first = next(other for other in graph if other in readers)
            fork = insert(first, "Identity", [x], x, f"{name_of(x)}#fork")
            for reader in readers:
                reader.replace_input_with(0, fork)


PASSES = (
    tidying.simplify_views,
    tidying.drop_gathers_in_order,
    tidying.drop_idle_views,
    tidying.drop_broadcasts,
    tidying.drop_nan_guards,
    norms.collapse_norms,
    norms.collapse_group_norms,
    activations.collapse_activations,
    layers.make_linear_layers,
    layers.spell_out_windows,
    layers.tie_weights,
    layers.fold_padding,
    layers.use_global_pools,
    layers.unfold_batch_norms,
    layers.fold_affine_steps,
    layers.split_layers,
    attention.split_projections,
    fork_before_layers,
)


def canonicalize(model: ir.Model, check: Check | None = None) -> ir.Model:
    """Return a copy in canonical form. It shares the model's weights, and changes none.

    A pass that fails the `check` is left out.
    """
    model = model.clone()
    common.RemoveInitializersFromInputsPass()(model)
    _fold(model)
    if any(op_of(node) == "Einsum" for node in model.graph):
        einsum.expand_einsums(model.graph)
        _fold(model)
    for value in model.graph.initializers.values():
        if value.const_value is not None:  # a protobuf's tensor is decoded anew on every read
            value.const_value = ir.Tensor(value.const_value.numpy(), name=value.name)
    model.opset_imports[DOMAIN] = 1
    rewrites = [*map(_on_models, PASSES)]
    if check:
        return rewrite_checked(model, rewrites, ir.Model.clone, float_run, check)
    # A graph holds on to the inputs that it has lost, and so to their weights. Its copy does not.
    return reduce(lambda model, rewrite: rewrite(model), rewrites, model.clone())


def _on_models(rewrite: Callable[[ir.Graph], None]) -> Callable[[ir.Model], ir.Model]:
    @wraps(rewrite)
    def apply(model: ir.Model) -> ir.Model:
        rewrite(model.graph)
        common.RemoveUnusedNodesPass()(model)
        if rewrite is PASSES[-1]:
            common.NameFixPass()(model)
        return model

    return apply


def _fold(model: ir.Model) -> None:
    # Folding reveals shapes, and shapes let more be folded.
    for _ in range(MOST_FOLDINGS):
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
        folded = fold_constants(
            model, onnx_shape_inference=True, output_size_limit=1 << 62, should_fold=_should_fold
        )
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        picked = _fold_static_sizes(model.graph)
        common.IdentityEliminationPass()(model)
        common.RemoveUnusedNodesPass()(model)
        shapes = [value.shape for node in model.graph for value in node.outputs]
        if not (picked or folded.modified) or all(
            shape is not None and shape.is_static() for shape in shapes
        ):
            break
    common.CommonSubexpressionEliminationPass()(model)


def _fold_static_sizes(graph: ir.Graph) -> bool:
    """Shape -> Gather or Slice  =>  a constant, if the axes that it picks are static"""
    changed = False
    for node in graph:
        shape = operand(node).producer() if has(node, Trait.PICKS) else None
        if shape is None or op_of(shape) != "Shape" or (sizes := operand(shape).shape) is None:
            continue
        arrays = [array for value in node.inputs[1:] if (array := constant(value)) is not None]
        if len(arrays) < len(node.inputs) - 1 or (pick := entry(node).evaluate) is None:
            continue
        span = slice(attributes(shape).get("start"), attributes(shape).get("end"))
        known = np.array([size if isinstance(size, int) else -1 for size in sizes[span]], np.int64)
        picked = pick(*map(torch.tensor, (known, *arrays)), **attributes(node)).numpy()
        if (picked >= 0).all():
            replace(node, "Identity", [picked])
            changed = True
    return changed


def _should_fold(node: ir.Node) -> bool:
    if has(node, Trait.EXPANDS):
        sizes = constant(node.inputs[-1])
        return sizes is not None and math.prod(sizes.tolist()) <= LARGEST_EXPANSION
    return not has(node, Trait.RANDOM)
