"""From the user's model to a canonical graph that is proved to be the same model."""

from collections.abc import Sequence

import onnx_ir as ir

from edge8.exporters.boundary import Feed
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.graph.checking import Check, Run
from edge8.exporters.graph.shapes import find_types
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.table import has
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.sources import standard
from edge8.exporters.sources.quantizers import has_quantizers, without_quantizers
from edge8.exporters.sources.source import Captured

# In a model that rounds, another order of additions sends a few values to the next code.
ROUNDED_SQNR = 20.0


def proved_graph(
    captured: Captured, feeds: Sequence[Feed], run_captured: Run
) -> tuple[ir.Model, dict[str, Encoding]]:
    """`run_captured` runs the captured graph. The report measures against that.

    The graph lacks any quantisers of the model's own; their encodings come beside it.
    """
    draws = any(has(node, Trait.RANDOM) for node in captured.model.graph.all_nodes())
    check = Check(run_captured if draws else captured.run, feeds)  # torch draws otherwise
    if not draws:
        require_match(check, run_captured, captured)
    model, learnt = captured.model, dict[str, Encoding]()
    if has_quantizers(model):
        model, learnt = without_quantizers(model)
        check = Check(standard.captured(model, "unrounded").run, feeds)
    graph = canonicalize(model, check)
    return canonicalize(graph, check) if find_types(graph, feeds[0]) else graph, learnt


def require_match(check: Check, run: Run, captured: Captured) -> float:
    """Gives the worst output's SQNR."""
    levels = check.levels(run)
    close = has_quantizers(captured.model) and levels.min() > ROUNDED_SQNR
    if not close and (wrong := check.fault(levels)) is not None:
        raise Edge8Error(
            f"the exported {captured.outputs[wrong].name!r} differs from the source's "
            f"({levels[wrong]:.1f} dB), so nothing was written. An op or a setting did not survive "
            "the export, or the model is not deterministic. Export parts of it to find the step, "
            "and rewrite that with other ops."
        )
    return float(levels.min())
