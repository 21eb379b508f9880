"""The graph that is calibrated for a target."""

from collections.abc import Callable
from functools import cache

import onnx_ir as ir

from edge8.exporters.boundary import Feed
from edge8.exporters.graph import unrolling
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.graph.checking import Check, float_run
from edge8.exporters.graph.nodes import op_of
from edge8.exporters.graph.shapes import fix_shapes, readers_of_sizes
from edge8.exporters.targets.target import Target


def graphs_for(
    model: ir.Model, example: Feed, ragged: bool, streams: bool
) -> Callable[[Target], ir.Model]:
    """Gives the model itself, or a copy for the example's shapes in which more can be planned.

    Sizes are folded on the targets that fix them, and in a stream, whose frames have one size.
    """
    branches = any(op_of(node) == "If" for node in model.graph)
    foldable = not ragged and (branches or bool(readers_of_sizes(model.graph)))
    sound = cache(lambda graph: Check(float_run(model), [example])(float_run(graph)))

    @cache
    def sized() -> ir.Model:
        return canonicalize(fix_shapes(model, example))

    @cache
    def unrolled(start: ir.Model, integer_only: bool) -> ir.Model:
        if not unrolling.applies(start.graph):
            return start
        copy = fix_shapes(start, example)
        unrolling.unroll_recurrences(copy.graph, unrolling.MOST_STEPS if integer_only else 1)
        if integer_only:
            unrolling.spell_out_spectra(copy.graph)
            unrolling.take_magnitudes(copy.graph)
        return canonicalize(copy)

    def graph_for(target: Target) -> ir.Model:
        graph = sized() if streams or (foldable and target.fixed_shapes) else model
        graph = unrolled(graph, bool(target.wide_bits)) if streams or target.wide_bits else graph
        return graph if graph is model or sound(graph) else model

    return graph_for
