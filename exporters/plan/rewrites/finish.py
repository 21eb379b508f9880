"""The one list of rewrites, which take a plan from calibration to the writers."""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress

import numpy as np
import onnx_ir as ir

from edge8.exporters.boundary import Feed, Pixels
from edge8.exporters.graph.branches import round_inner_weights
from edge8.exporters.graph.checking import Check, float_run, rewrite_checked
from edge8.exporters.graph.nodes import name_of, op_of, parameter, set_constant
from edge8.exporters.graph.shapes import fix_shapes
from edge8.exporters.ops.layers import is_layer, is_tied
from edge8.exporters.ops.table import entry
from edge8.exporters.plan.choice import Form
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.rewrites.channel_padding import pad_depthwise_channels
from edge8.exporters.plan.rewrites.kernel_splitting import split_large_depthwise
from edge8.exporters.plan.rewrites.pixel_input import take_pixels
from edge8.exporters.runtimes.lite_session import MAIN


def keep_norms_apart(plan: Plan) -> Plan:
    """Add -> LayerNormalization  =>  Sum -> LayerNormalization

    ONNX Runtime would fuse the two into SkipLayerNormalization, which is six times slower.
    """
    for node in plan.program.nodes():
        readers = map(op_of, node.outputs[0].consumers())
        if (
            op_of(node) == "Add"
            and not plan.choice(node).writes
            and "LayerNormalization" in readers
        ):
            node.op_type = "Sum"
    return plan


def make_multipliers_exact(plan: Plan) -> Plan:
    """Nudge the weights' scales so that the target holds each layer's multipliers exactly."""
    bits, weights = plan.target and plan.target.multiplier_bits, dict(plan.weights)
    assert bits
    for node in filter(is_layer, plan.program.nodes()):
        choice = plan.choice(node)
        if (old := plan.rounded(node).get(1)) and (reads := choice.read(0)) and choice.writes:
            ratio = reads.scale / choice.writes.scale
            fraction, power = np.frexp(old.scales.astype(float) * ratio)
            exact = np.ldexp(np.rint(fraction * 2**bits), power - bits)
            if is_tied(node):
                set_constant(node, 1, parameter(node, 1))
            # A hair above, so that float32's rounding cannot take it to the step below.
            scales = (exact / ratio * (1 + 5e-7)).astype(np.float32)
            weights[name_of(node.inputs[1])] = replace(old, scales=scales)
    return replace(plan, weights=weights)


def choose_spellings(plan: Plan) -> Plan:
    """Give each integer node the first of its target's forms that applies to it."""
    assert plan.target
    choices = dict(plan.choices)
    for node in plan.program.nodes():
        choice, forms = plan.choice(node), entry(node).forms
        for name in filter(forms.__contains__, plan.target.spellings if choice.writes else ()):
            if (steps := forms[name](node, choice)) is not None:
                choices[name_of(node)] = replace(choice, form=Form(name, steps))
                break
    return replace(plan, choices=choices)


FOR_SPEED = {
    "keep norms apart": keep_norms_apart,
    "pad depthwise channels": pad_depthwise_channels,
    "split large depthwise": split_large_depthwise,
}


def finish(plan: Plan, example: Feed) -> Plan:
    """`example` gives the shapes, where the target fixes them, and checks the changed graph."""
    target = plan.target
    assert target

    def fix_sizes(plan: Plan) -> Plan:
        lengths = plan.lengths
        if lengths and not target.signatures:
            lengths = replace(lengths, sizes=lengths.sizes[:1])
        signatures = {MAIN: fix_shapes(plan.model, example)}
        for size, feed in (
            [*zip(lengths.sizes, lengths.examples(example), strict=True)][1:] if lengths else ()
        ):
            signatures[f"length_{size}"] = fix_shapes(plan.model, feed, f"#{size}")
        return replace(plan, program=replace(plan.program, signatures=signatures), lengths=lengths)

    def round_bodies(plan: Plan) -> Plan:
        round_inner_weights(plan.model)
        return replace(plan, lengths=None)

    for_speed = [rewrite for name, rewrite in FOR_SPEED.items() if name in target.rewrites]
    needed: dict[Callable[[Plan], Plan], object] = {
        take_pixels: Pixels.taken(plan.preprocessing),
        fix_sizes: target.fixed_shapes,
        round_bodies: not target.fixed_shapes,
        choose_spellings: target.spellings,
        make_multipliers_exact: target.multiplier_bits,
    }
    if for_speed:
        check = Check(float_run(plan.model), [example])
        plan = rewrite_checked(plan, for_speed, _copy, lambda plan: float_run(plan.model), check)
    plan = _copy(plan)
    for rewrite in compress(needed, needed.values()):
        plan = rewrite(plan)
    return plan


def _copy(plan: Plan) -> Plan:
    return replace(plan, program=plan.program.map(ir.Model.clone))
