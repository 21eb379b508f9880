"""The simulator gives what each target's runtime gives, op by op and for whole networks."""

from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest
import torch
from graph_checks import normal, sqnr
from layer_zoo import FAMILIES, Family
from onnx_ir.passes import common
from random_graphs import SEEDS, RandomNetwork
from small_networks import canonical, plan_at

from edge8.calibration.pipeline import Pipeline, Request
from edge8.calibration.precision.cost_model import CostModel
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import constant, describe, is_live
from edge8.exporters.graph.program import Program
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.simulation import Simulator
from edge8.exporters.runtimes import qnn
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.targets.catalogue import TARGETS
from edge8.exporters.write import write_file

# Where one maximum carries the noise, fewer samples leave the SQNR uncertain by a dB.
SAMPLES = 96
# Above this, the order of float additions is the only noise.
FLOAT_DB = 70
# The kernels of 16 bits interpolate in tables, so they are held to half a code of 8 bits.
WIDE_CODES = 128


# QNN's emulator rounds in ways of its own, which the simulator does not follow.
MOST_GAP, MOST_WIDE_CODES = {"qnn": 3.5}, {"qnn": 256}
# What QNN refuses to load; two 16-bit ConvTransposes that it gets wrong; a tie that it breaks.
LEFT_OUT = {
    "qnn": {
        *("adaptive average", "dilated max pool", "circular", "unit length", "unfold", "windows"),
        *(f"seed {seed}" for seed in (3, 13, 25, 37)),
        *("best rows", "seed 4", "seed 27", "row of a maximum"),
    },
}
# QNN compiles these as networks, but not with every tensor at the boundary.
ONLY_WHOLE = {"qnn": {"pixel unshuffle", *(f"seed {seed}" for seed in (1, 2, 15, 23, 32, 36))}}


class Together(torch.nn.Module):
    """Networks side by side, so that one compilation serves them all."""

    def __init__(self, seeds):
        super().__init__()
        self.networks = torch.nn.ModuleDict({f"seed {seed}": RandomNetwork(seed) for seed in seeds})

    def forward(self, *inputs):
        pairs = zip(self.networks.items(), inputs, strict=True)
        return {name: network(x) for (name, network), x in pairs}


@cache
def source(name):
    if name in FAMILIES:
        return canonical(zoo := Family(name).eval(), normal(SAMPLES, *zoo.shape[1:]))
    together = Together(SEEDS[name::2]).eval()
    shapes = (network.shape[1:] for network in together.networks.values())
    return canonical(together, {f"x{i}": normal(SAMPLES, *s, seed=i) for i, s in enumerate(shapes)})


@cache
def calibrated(name, outputs=None):
    model, samples = source(name)
    model = model.clone()
    for value in [v for v in model.graph.outputs if outputs and v.name not in outputs]:
        model.graph.outputs.remove(value)
    common.RemoveUnusedNodesPass()(model)
    for value in [value for value in model.graph.inputs if not value.uses()]:
        model.graph.inputs.remove(value)
    return Pipeline(model, samples, next(samples.batches(1)), Request())


def groups_for(name, target):
    """The outputs, less those that need an op which the target has no form of."""
    statistics, lost = calibrated(name).statistics, set()
    options = CostModel(statistics, target)
    for node in statistics.model.graph:
        if not options(node) or lost.intersection(node.inputs):
            lost.update(node.outputs)
    kept = [value.name for value in statistics.model.graph.outputs if value not in lost]
    kept = tuple(name for name in kept if name not in LEFT_OUT.get(target.name, ()))
    # Side by side, they need more memory than QNN's emulator has.
    return [(name,) for name in kept] if target.name == "qnn" else [kept]


def apart(plan, feed):
    """A plan in which each rounding node has inputs and outputs of its own, and a feed for it."""
    seen, simulator = {}, Simulator(plan)
    simulator(feed, seen.__setitem__)
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(plan.model.opset_imports))
    boundary, own_feed = {}, {}

    def given(node, position, value):
        name, array, reads = value.name, constant(value), plan.choice(node).read(position)
        if array is None:
            name, array = f"{node.name}:{position}", simulator.round(seen[value], reads).numpy()
        if name in graph.initializers:
            return graph.initializers[name]
        copy = ir.val(name, value.dtype, array.shape)
        if is_live(value):
            graph.inputs.append(copy)
            own_feed[name], boundary[name] = array, reads
        else:
            copy.const_value = ir.tensor(array, name=name)
            graph.register_initializer(copy)
        return copy

    for node in plan.model.graph:
        choice = plan.choice(node)
        if choice.kernel.inputs and any(map(is_live, node.inputs)) and is_live(node.outputs[0]):
            inputs = [
                value and given(node, *pair)
                for pair in enumerate(node.inputs)
                for value in pair[1:]
            ]
            outputs = [ir.val(value.name, value.dtype, seen[value].shape) for value in node.outputs]
            graph.append(
                ir.Node(
                    node.domain,
                    node.op_type,
                    inputs,
                    node.attributes.values(),
                    outputs=outputs,
                    name=node.name,
                )
            )
            graph.outputs.extend(outputs)
            boundary |= {v.name: choice.writes for v in outputs if v.dtype.is_floating_point()}
    boundary = {name: encoding for name, encoding in boundary.items() if encoding}
    program = Program.of(ir.Model(graph, ir_version=plan.model.ir_version))
    unsigned = frozenset(() if plan.target.fixed_shapes else boundary)
    return replace(plan, program=program, boundary=boundary, unsigned=unsigned), own_feed


def on_runtime(plan, folder):
    write_file(plan, path := folder / f"file{plan.target.suffix}")
    return open_file(path)


def op_errors(plan, feed, folder):
    plan, feed = apart(plan, feed)
    if not len(plan.model.graph):
        return
    pairs = zip(on_runtime(plan, folder).run(feed), Simulator(plan)(feed), strict=True)
    for value, (found, expected) in zip(plan.model.graph.outputs, pairs, strict=True):
        writes = plan.boundary.get(value.name) or Encoding.of_constant(found)
        yield (
            value.producer(),
            plan.choice(value.producer()),
            np.abs(found - expected.numpy()).max() / writes.scale,
        )


def network_gaps(plan, pipeline, folder):
    runner, feeds = on_runtime(plan, folder), [*pipeline.samples.batches(1)]
    models = Evaluator(pipeline.statistics.model), Simulator(plan), runner.run
    exact, simulated, found = (
        [*map(np.concatenate, zip(*map(m, feeds), strict=True))] for m in models
    )
    for value, *results in zip(plan.model.graph.outputs, exact, simulated, found, strict=True):
        yield value.name, sqnr(results[0], results[1]), sqnr(results[0], results[2])


@pytest.mark.parametrize("position", [0, -1], ids=["fastest", "most accurate"])
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("name", [*FAMILIES, 0, 1])
def test_the_simulator_gives_what_the_runtime_gives(name, target, position, tmp_path, monkeypatch):
    if target.extra and not target.extra.installed:
        pytest.skip(f"needs {target.extra.title}")
    monkeypatch.setattr(qnn, "_compile_apart", lambda path: None)  # a second for each file
    for outputs in groups_for(name, target):
        plan = plan_at(pipeline := calibrated(name, outputs), target, position)
        for output, *levels in network_gaps(plan, pipeline, tmp_path):
            simulated, measured = np.minimum(levels, FLOAT_DB)
            assert simulated == pytest.approx(measured, abs=MOST_GAP.get(target.name, 1)), output
        if ONLY_WHOLE.get(target.name, set()).isdisjoint(outputs):
            for node, choice, codes in op_errors(plan, pipeline.example, tmp_path):
                wide = MOST_WIDE_CODES.get(target.name, WIDE_CODES)
                most = wide if choice.kernel.bits == 16 else 1
                assert codes <= 1.01 * most, describe(node)
