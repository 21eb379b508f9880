"""Error along the network, measured on the written file.

For each layer, three figures:

- piled up: the file's value against the float model's;
- added: the file's value against the float layer run on the file's own inputs to it;
- alone: the output's SQNR when that added error, and no other, is put into the float model.

Only the last says whether an error matters, so it ranks the layers. It takes a run of the model
for each layer, so a large model has it measured for the likeliest suspects alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from edge8.calibration.data.batches import whole_batches
from edge8.calibration.data.samples import Samples
from edge8.calibration.resources import one_thread, return_freed_memory
from edge8.exporters.boundary import Array, Feed, Pixels
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.graph.nodes import fixed_batch, is_live, name_of, op_of
from edge8.exporters.graph.program import Program
from edge8.exporters.ops.function import function_of
from edge8.exporters.ops.table import has
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.rewrites.pixel_input import as_taken
from edge8.exporters.runtimes.runner import Runner
from edge8.exporters.sources.load import open_source
from edge8.reports.diagnosis import findings
from edge8.reports.diagnosis.blocks import WEIGHTED, Block, Blocks
from edge8.reports.diagnosis.damage import Comparison, measure_damage
from edge8.reports.diagnosis.drift import Drift, drift_of, find_drift
from edge8.reports.diagnosis.findings import RoundedTensor
from edge8.reports.diagnosis.matching import Match, follow, match_foreign, match_own
from edge8.reports.diagnosis.record import Diagnosis, Finding, LayerError
from edge8.reports.diagnosis.remedies import Remedies
from edge8.reports.diagnosis.replay import Replay
from edge8.reports.metrics.intervals import decibels

TRACED_ELEMENTS, ELEMENTS_OF_A_TRACE = 20_000_000, 4000
MOST_TRACED = 32
MOST_FINDINGS = 5
SMALLEST_SHARE = 0.02
NEGLIGIBLE_DB = 90.0  # what float arithmetic in another order gives


def float_plan(path: Path) -> Plan:
    """What stands for the plan of another tool's file: the float model's graph, with no choices."""
    return Plan(Program.of(canonicalize(open_source(path).capture([]).model)))


@one_thread()
def diagnose(plan: Plan, runner: Runner, samples: Samples, sqnr: float) -> Diagnosis:
    """`sqnr` is that of the file's output."""
    model, blocks, replay, tracer = plan.model, Blocks(plan), Replay(plan.model), runner.tracer()
    batch = fixed_batch(model) or 1
    pixels = runner.metadata and Pixels.taken(runner.metadata.preprocessing)

    def feeds(count: int, size: int = batch) -> Iterator[Feed]:
        return whole_batches(model, samples.spread(max(count // batch, 1) * batch), size)

    trace = tracer(first := next(feeds(1)))
    weights = sum(v.const_value.size for v in model.graph.initializers.values() if v.const_value)
    cost = sum(array.size + ELEMENTS_OF_A_TRACE for array in trace.values()) + weights // 8
    count = min(max(TRACED_ELEMENTS * batch // max(cost, 1), 1), MOST_TRACED, len(samples))
    if plan.target:
        matches = match_own(filter(is_live, blocks.of), trace)
    else:
        if not fixed_batch(model):  # small tensors need more evidence
            trace = tracer(first := next(feeds(count, count)))
        trace.pop(pixels.input if pixels else "", None)  # the float model reads other numbers
        matches = match_other(
            replay, [name_of(v) for v in blocks.of if is_live(v)], first, trace, sqnr
        )
    rounded, exits = rounded_tensors(plan, runner, matches), blocks.exits(matches)
    ends = {name: matches[name] for name in chain(*exits.values())}
    runs = []
    for feed in feeds(count) if exits else ():
        trace = tracer(feed)
        runs.append(
            (as_taken(plan, feed), {name: match.read(trace) for name, match in ends.items()})
        )
    del trace, tracer  # which holds every tensor
    return_freed_memory()

    both = Comparison(replay, list(ends), list(matches))
    while runs:
        both.add(*runs.pop(0))
    exits = {b: names for b, names in exits.items() if any(both.energies[n][0] for n in names)}
    # If matching stops short of the outputs, some of their noise belongs to no layer here.
    complete = any(blocks.of.get(output) in exits for output in model.graph.outputs)
    layers = layer_errors(both, exits, rounded, 0 if complete else 10 ** (-sqnr / 10))
    remedies = Remedies(plan, feeds(MOST_TRACED))
    found = (
        explain(blocks, b, layers, rounded, both.values, remedies) for b in worst_blocks(layers)
    )
    drift = check_drift(samples, rounded, both.values, plan.offsets)
    return Diagnosis(count, len(blocks.all), tuple(layers.values()), tuple(found), drift)


def match_other(
    replay: Replay, names: Sequence[str], feed: Feed, trace: Mapping[str, Array], sqnr: float
) -> dict[str, Match]:
    matches = match_foreign(replay.read(feed, names), trace, sqnr)
    if all(match.source == name for name, match in matches.items()):
        return matches
    return follow(replay, names, feed, trace, matches, sqnr)


def rounded_tensors(
    plan: Plan, runner: Runner, matches: Mapping[str, Match]
) -> dict[str, RoundedTensor]:
    if not plan.target:
        ranges = runner.ranges()
        return {
            k: RoundedTensor(ranges[m.source]) for k, m in matches.items() if m.source in ranges
        }
    found: dict[str, RoundedTensor] = {}
    for node in plan.model.graph:
        choice = plan.choice(node)
        for value, encoding in (
            *zip(node.inputs, choice.reads, strict=False),
            (node.outputs[0], choice.writes),
        ):
            if value and encoding and is_live(value):
                tensor = RoundedTensor(
                    (encoding.low, encoding.high), plan.forecasts.get(name_of(value))
                )
                found[name_of(value)] = tensor
                # A copy that is rounded for some readers only stands for its original, if need be.
                if (copy := value.producer()) and op_of(copy) == "Identity":
                    found.setdefault(name_of(copy.inputs[0]), tensor)
    return found


def layer_errors(
    both: Comparison,
    exits: Mapping[Block, list[str]],
    rounded: Mapping[str, RoundedTensor],
    least: float,
) -> dict[Block, LayerError]:
    damage, rest = measure_damage(both, exits, rounded)
    total = max(sum(damage.values()) + rest, least) or 1.0
    return {
        block: LayerError(
            block.name,
            block.ops,
            block.kernel,
            *both.levels(names),
            *((decibels(1, damage[block]), damage[block] / total) if block in damage else ()),
        )
        for block, names in exits.items()
    }


def worst_blocks(layers: Mapping[Block, LayerError]) -> list[Block]:
    shares = {
        block: layer.share or 0
        for block, layer in layers.items()
        if layer.alone_sqnr is not None and layer.alone_sqnr < NEGLIGIBLE_DB
    }
    worst = sorted(shares, key=shares.__getitem__, reverse=True)[:MOST_FINDINGS]
    return worst[:1] + [block for block in worst[1:] if shares[block] > SMALLEST_SHARE]


def explain(
    blocks: Blocks,
    block: Block,
    layers: Mapping[Block, LayerError],
    rounded: Mapping[str, RoundedTensor],
    values: Mapping[str, list[Array]],
    remedies: Remedies,
) -> Finding:
    # An input's rounding counts as the block's own if it is not done where the input is written.
    exact = {other for other, layer in layers.items() if layer.added_sqnr > NEGLIGIBLE_DB}
    unrounded = not any(value.name in rounded for value in block.values)
    inputs = (
        value
        for value in blocks.inputs(block)
        if blocks.of[value] in exact or (unrounded and len(value.consumers()) > 1)
    )
    traced = {name_of(value): value for value in (*inputs, *block.values) if value.name in values}
    name = findings.worst_tensor(list(traced), rounded, values)
    counts = findings.count_values(traced[name], values[name], rounded.get(name))
    functions = (function_of(n) for n in traced[name].consumers() if op_of(n) == "Activation")
    curved = any(not (function.homogeneous or function.clips_to) for function in functions)
    cause = findings.cause(counts, values[name], block.kernel, curved)
    before = (blocks.of[value] for value in blocks.inputs(block))
    if hidden := [
        b.name for b in before if b not in layers and b.nodes and has(b.nodes[0], WEIGHTED)
    ]:
        cause += f" The figure includes {hidden[0]}, which could not be matched on its own."
    share, alone = layers[block].share or 0.0, layers[block].alone_sqnr or 0.0
    place, (remedy, gain) = [*layers].index(block), remedies(blocks.patterns(block), share)
    return Finding(
        block.name, place, block.ops, block.kernel, share, alone, cause, remedy, counts, gain
    )


def check_drift(
    samples: Samples,
    rounded: Mapping[str, RoundedTensor],
    values: Mapping[str, list[Array]],
    offsets: Mapping[str, float],
) -> Drift:
    """Another tool's inner ranges may clip on purpose, so only its inputs are checked."""
    chosen, names = samples.spread(MOST_TRACED), [name for name in samples[0] if name in rounded]
    seen = {name: tensor.forecast.extremes for name, tensor in rounded.items() if tensor.forecast}
    inputs = []
    for name in names:
        (low, high), offset = seen.pop(name, rounded[name].chosen), offsets.get(name, 0)
        inputs.append(drift_of(name, (low + offset, high + offset), (f[name] for f in chosen)))
    return find_drift(inputs, seen, values)
